defmodule Rexla.Idioms do
  @moduledoc false
  # Expressions that Nx builds from ordinary nodes before a compiler sees them, and that are wrong
  # or slow as written. Each is recognised by its structure and replaced. One that does not match
  # runs as written.

  alias Rexla.Idioms.{GradientRules, GuardedLoops, LinearAlgebra, LoopGradient}
  alias Rexla.Value

  @doc """
  Rewrites the expressions whose results are `roots`.

  Linear algebra goes first, since it replaces the loops in Nx's factorisations along with their
  gradients. The gradient loops that remain are recognised by how Nx wrote them.
  """
  @spec rewrite([Value.tensor()]) :: [Value.tensor()]
  def rewrite(roots) do
    roots
    |> LinearAlgebra.rewrite()
    |> GradientRules.rewrite()
    |> LoopGradient.rewrite(roots)
    |> LoopGradient.share()
    |> GuardedLoops.rewrite()
  end

  @doc "Mends gradients only, and leaves an expression that Nx can differentiate again."
  @spec mend_gradients([Value.tensor()]) :: [Value.tensor()]
  def mend_gradients(roots), do: roots |> GradientRules.rewrite() |> LoopGradient.rewrite(roots)
end
