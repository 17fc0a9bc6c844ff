defmodule Rexla.Idioms.LinearAlgebra.Index do
  @moduledoc false
  # The nodes that a program will run, in all its scopes, and the users of each. The default body
  # of a block that has a native form never runs, so it is left out. So is one that
  # `as_written/2` makes.

  alias Nx.Defn.{Expr, Tree}
  alias Nx.Tensor, as: T
  alias Rexla.{Lowering, Value}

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
  def nodes(roots), do: roots |> Enum.reduce({[], %{}}, &visit/2) |> elem(0) |> Enum.reverse()

  @spec new([Value.tensor()]) :: t()
  def new(nodes) do
    edges = for node <- nodes, operand <- operands(node), do: {operand.data.id, node}
    Enum.group_by(edges, &elem(&1, 0), &elem(&1, 1))
  end

  @spec users(t(), Value.tensor()) :: [Value.tensor()]
  def users(index, node), do: Map.get(index, node.data.id, [])

  @doc "The operands as the node sees them: each use has its own names and vectorized axes."
  @spec operands(Value.tensor()) :: [Value.tensor()]
  def operands(node), do: node |> map_operands([], &{&1, [&1 | &2]}) |> elem(1)

  @doc "The results of `fun`, hidden from the search for idioms."
  @spec as_written(Value.tensor(), (Value.tensor() -> [Value.tensor()])) :: [Value.tensor()]
  def as_written(operand, fun) do
    body = fn _block, a -> List.to_tuple(fun.(a)) end
    Tuple.to_list(Expr.block(%AsWritten{}, nil, [operand], body))
  end

  @doc "Makes the replacements, also within one another. A node keeps its id if no operand changed."
  @spec substitute([Value.tensor()], replacements()) :: [Value.tensor()]
  def substitute(roots, replacements) when replacements == %{}, do: roots

  def substitute(roots, replacements),
    do: roots |> Enum.map_reduce(%{}, &substitute(&1, &2, replacements)) |> elem(0)

  defp substitute(%T{data: %Expr{id: id}} = node, done, replacements) do
    {data, done} =
      case {done, replacements} do
        {%{^id => data}, _} ->
          {data, done}

        {_, %{^id => replacement}} ->
          {replacement, done} = substitute(replacement, done, replacements)
          {replacement.data, done}

        _ ->
          {args, done} = map_operands(node, done, &substitute(&1, &2, replacements))
          same? = Enum.all?(operands(node), &(done[&1.data.id].id == &1.data.id))
          {if(same?, do: node, else: Tree.put_args(node, args)).data, done}
      end

    {%{node | data: data}, Map.put(done, id, data)}
  end

  defp visit(%T{data: %Expr{id: id}} = node, {order, seen} = acc) do
    if is_map_key(seen, id) do
      acc
    else
      {_, {order, seen}} =
        map_operands(node, {order, Map.put(seen, id, [])}, &{&1, visit(&1, &2)})

      {[node | order], seen}
    end
  end

  defp map_operands(%T{data: %Expr{op: op, args: args}} = node, acc, fun) do
    mode = if op == :block and closed?(hd(args)), do: :scope, else: :all

    Tree.apply_args(node, mode, acc, fn
      %T{data: %Expr{}} = operand, acc -> fun.(operand, acc)
      options, acc -> {options, acc}
    end)
  end

  defp closed?(block), do: is_struct(block, AsWritten) or Lowering.Block.native?(block)
end
