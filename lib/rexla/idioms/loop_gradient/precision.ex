defmodule Rexla.Idioms.LoopGradient.Precision do
  @moduledoc false
  # Nx gives a loop's cotangent the type that it had on entering the loop, which is often that of an
  # f32 constant even where the state is f64. The program's types must stand, but an f64 result that
  # follows should not have f32's digits. So the rounding is put off past the ops that gradients are
  # made of, and is dropped if one of those is f64.

  alias Nx.Defn.Expr
  alias Nx.Tensor, as: T
  alias Rexla.Tree

  @typep tensor :: Rexla.Value.tensor()

  @ops ~w(add subtract multiply divide negate select sum window_sum dot conv reshape squeeze transpose
          broadcast reverse slice put_slice pad concatenate stack gather indexed_add indexed_put)a

  @doc "Gives a cotangent the type that Nx has declared."
  @spec declare(tensor(), Nx.Type.t()) :: tensor()
  def declare(%T{type: {:c, _}}, {kind, _}) when kind != :c do
    raise ArgumentError, """
    cannot compute the gradient of a while loop with respect to complex state, because Nx has \
    given that gradient a real type. Carry the real and imaginary parts as separate tensors, or \
    write the loop with a generator and `unroll: true`\
    """
  end

  def declare(%T{type: {:f, 64}} = wide, {:f, 32} = type),
    do: Expr.metadata(Nx.as_type(wide, type), %{__MODULE__ => :rounded})

  def declare(cotangent, type), do: Nx.as_type(cotangent, type)

  @doc "The value as it was before `declare/2` rounded it."
  @spec unrounded(tensor()) :: tensor()
  def unrounded(%T{data: %Expr{op: :metadata, args: [rounded, %{__MODULE__ => _}]}} = node) do
    case rounded.data do
      %Expr{op: :as_type, args: [wide]} -> %{node | type: wide.type, data: wide.data}
      %Expr{} -> node
    end
  end

  def unrounded(node), do: node

  @doc "Moves the rounding of a node's operands to its result."
  @spec defer(tensor()) :: tensor()
  def defer(%T{data: %Expr{op: op}, type: {:f, bits}} = node)
      when (op in @ops and bits >= 32) or (op == :as_type and bits == 64) do
    if Enum.any?(Tree.operands(node, :scope), &(unrounded(&1).type != &1.type)) do
      {args, _} = Nx.Defn.Tree.apply_args(node, nil, &{unrounded(&1), &2})
      declare(Nx.Defn.Tree.put_args(%{Tree.bare(node) | type: {:f, 64}}, args), node.type)
    else
      node
    end
  end

  def defer(node), do: node
end
