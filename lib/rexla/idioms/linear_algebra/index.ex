defmodule Rexla.Idioms.LinearAlgebra.Index do
  @moduledoc false
  # The nodes that a program will run, in all its scopes, and the users of each. The default body
  # of a block that has a native form never runs, so it is left out. So is one that
  # `as_written/2` makes.

  alias Nx.Defn.Expr
  alias Nx.Tensor, as: T
  alias Rexla.{Lowering, Tree, Value}

  defmodule AsWritten do
    @moduledoc false
    # A block whose body is not searched.
    defstruct []
  end

  @typedoc "The users of each node, by its id."
  @type t :: %{term() => [Value.tensor()]}

  @typedoc "What takes the place of each node, by its id. It has that node's type and extents."
  @type replacements :: %{term() => Value.tensor()}

  @doc "The nodes that `roots` need, each after its operands."
  @spec nodes([Value.tensor()]) :: [Value.tensor()]
  def nodes(roots), do: roots |> Tree.nodes(&mode/1) |> Enum.reverse()

  @spec new([Value.tensor()]) :: t()
  def new(nodes) do
    edges = for node <- nodes, operand <- operands(node), do: {operand.data.id, node}
    Enum.group_by(edges, &elem(&1, 0), &elem(&1, 1))
  end

  @spec users(t(), Value.tensor()) :: [Value.tensor()]
  def users(index, node), do: Map.get(index, node.data.id, [])

  @spec operands(Value.tensor()) :: [Value.tensor()]
  def operands(node), do: Tree.operands(node, &mode/1)

  @doc "The results of `fun`, hidden from the search for idioms."
  @spec as_written(Value.tensor(), (Value.tensor() -> [Value.tensor()])) :: [Value.tensor()]
  def as_written(operand, fun) do
    body = fn _block, a -> List.to_tuple(fun.(a)) end
    Tuple.to_list(Expr.block(%AsWritten{}, nil, [operand], body))
  end

  @doc "Makes the replacements, also within one another. A node keeps its id if no operand changed."
  @spec substitute([Value.tensor()], replacements()) :: [Value.tensor()]
  def substitute(roots, nodes), do: Tree.substitute_recursively(roots, &mode/1, nodes)

  defp mode(%T{data: %Expr{op: op, args: args}}),
    do: if(op == :block and closed?(hd(args)), do: :scope, else: :all)

  defp closed?(block), do: is_struct(block, AsWritten) or Lowering.Block.native?(block)
end
