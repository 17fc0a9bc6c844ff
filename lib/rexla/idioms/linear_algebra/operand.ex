defmodule Rexla.Idioms.LinearAlgebra.Operand do
  @moduledoc false
  # The nodes where a default body may start. Each body first views its operand as a batch of
  # matrices along an axis of its own naming. The name only says where to look: a match decides.

  alias Nx.Block.LinAlg
  alias Nx.Defn.{Expr, Tree}
  alias Nx.Tensor, as: T
  alias Rexla.Idioms.LinearAlgebra.Index
  alias Rexla.Value

  @typedoc "A batch of matrices, and the name that a body gave to its first axis."
  @type t :: {Value.tensor(), :collapsed_axes | :vector}

  @doc "Those among `nodes`, in order. Every body that is worth replacing has a loop or a branch."
  @spec all([Value.tensor()]) :: [t()]
  def all(nodes) do
    if Enum.any?(nodes, &(&1.data.op in [:while, :cond])),
      do:
        Enum.uniq_by(sliced(nodes) ++ named(nodes), fn {view, name} -> {view.data.id, name} end),
      else: []
  end

  @doc "The tensor that a node is a slice of, or else the node."
  @spec source(Value.tensor()) :: Value.tensor()
  def source(node) do
    case node.data do
      %Expr{op: :slice, args: [tensor | _]} -> tensor
      %Expr{op: :squeeze, args: [%T{data: %Expr{op: :slice}} = slice, _]} -> source(slice)
      %Expr{} -> node
    end
  end

  @doc "What `node` takes from `source`, taken from `other`."
  @spec sliced_like(Value.tensor(), Value.tensor(), Value.tensor()) :: Value.tensor()
  def sliced_like(%T{data: %Expr{id: id}}, %T{data: %Expr{id: id}}, other), do: other

  def sliced_like(%T{data: %Expr{args: [inner | rest]}} = node, source, other),
    do: Tree.put_args(node, [sliced_like(inner, source, other) | rest])

  defp named(nodes) do
    for node <- nodes,
        %T{data: %Expr{op: op}} = view <- Index.operands(node),
        name = batch_name(view),
        name in [:collapsed_axes, :vector] and op not in [:constant, :iota, :eye],
        not Enum.any?(Index.operands(view), &(batch_name(&1) == name)),
        do: {view, name}
  end

  defp batch_name(%T{vectorized_axes: [{name, _}], shape: {_, _}}), do: name
  defp batch_name(%T{vectorized_axes: [], names: [name, _, _]}), do: name
  defp batch_name(%T{}), do: nil

  # The body of `eigh` starts with slices, and Nx merges a slice of a slice. So an operand that is
  # itself one is seen only at its block.
  defp sliced(nodes) do
    for %T{data: %Expr{op: :block, args: [%LinAlg.Eigh{}, [operand] | _]}} <- nodes,
        Nx.rank(operand) == 3 and source(operand).data.id != operand.data.id,
        do: {operand, :collapsed_axes}
  end
end
