defmodule Rexla.Idioms.LoopGradient.Residuals do
  @moduledoc false
  # The values of a loop's body that are cheaper to record than to compute again for its pullback.

  alias Nx.Defn.Expr
  alias Nx.Tensor, as: T
  alias Rexla.Tree

  @typep tensor :: Rexla.Value.tensor()

  # Writing an element to a tape and reading it back costs about so many multiply-adds. Guessed.
  @min_terms 16

  @doc "The products and convolutions that both `body` and `step` compute, or the sums of those."
  @spec choose([tensor()], [tensor()]) :: [tensor()]
  def choose(body, step) do
    depths = Tree.depths(body)

    costly =
      for node <- Enum.reverse(Tree.nodes(body, :scope)),
          depths[Tree.key(node)] == 0,
          reduce: MapSet.new() do
        costly -> if costly?(node, costly), do: MapSet.put(costly, node.data.id), else: costly
      end

    recorded? = &(&1.data.id in costly)
    for node <- Tree.nodes(step, :scope, recorded?), recorded?.(node), do: Tree.bare(node)
  end

  defp costly?(%T{data: %Expr{op: :dot, args: [left, axes | _]}}, _costly),
    do: Enum.product_by(axes, &elem(left.shape, &1)) >= @min_terms

  defp costly?(%T{data: %Expr{op: :conv}}, _costly), do: true

  defp costly?(%T{data: %Expr{op: op, args: args}} = node, costly) when op in [:add, :subtract],
    do: Enum.any?(args, &(&1.data.id in costly and Nx.flat_size(&1) == Nx.flat_size(node)))

  defp costly?(_node, _costly), do: false
end
