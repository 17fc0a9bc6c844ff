defmodule Rexla.Idioms.LinearAlgebra do
  @moduledoc false

  @spec rewrite([Rexla.Value.tensor()]) :: [Rexla.Value.tensor()]
  def rewrite(roots), do: roots
end
