defmodule Rexla.Idioms do
  @moduledoc false
  # Expressions that Nx builds from ordinary nodes before a compiler sees them, and that are wrong
  # or slow as written. Each is recognised by its structure and replaced. One that does not match
  # runs as written.

  alias Rexla.Idioms.{LinearAlgebra, LoopGradient}
  alias Rexla.Value

  @doc "Rewrites the expressions whose results are `roots`."
  @spec rewrite([Value.tensor()]) :: [Value.tensor()]
  def rewrite(roots), do: roots |> LoopGradient.rewrite() |> LinearAlgebra.rewrite()
end
