defmodule Rexla.Idioms.LinearAlgebra do
  @moduledoc false
  # Linear algebra that Nx writes out as ordinary nodes: the default bodies that its gradient
  # traces again, the test for a singular matrix in `invert`, and the gradients of the branches
  # in `pinv` and `invert`.
  #
  # Each is found by tracing the installed Nx on the same operand and comparing the two. A program
  # with none of them costs a few walks over its nodes. The pass may be run on its own result.

  alias Rexla.Idioms.LinearAlgebra.{Branches, DefaultBody, Index, Inverse, Operand}
  alias Rexla.Idioms.LoopGradient.Precision
  alias Rexla.{Tree, Value}

  @spec rewrite([Value.tensor()]) :: [Value.tensor()]
  def rewrite(roots) do
    nodes = Index.nodes(roots)

    case Branches.operands(nodes) do
      [] ->
        replace(roots, nodes)

      operands ->
        roots = Tree.tracing(fn -> Branches.rewrite(roots, operands, Index.new(nodes)) end)
        replace(roots, Index.nodes(roots))
    end
  end

  defp replace(roots, nodes) do
    case {Operand.all(nodes), Inverse.determinants(nodes)} do
      {[], []} -> roots
      found -> Tree.tracing(fn -> replace(roots, found, Index.new(nodes)) end)
    end
  end

  defp replace(roots, {operands, determinants}, index) do
    bodies = DefaultBody.replacements(operands, index)
    roots = Index.substitute(roots, Map.merge(bodies, Inverse.replacements(determinants, index)))

    # A body's loops have cotangents of too narrow a type, as any loops do.
    if bodies == %{}, do: roots, else: Tree.map(roots, :all, &Precision.defer/1)
  end
end
