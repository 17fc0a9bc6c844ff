defmodule Rexla.Idioms.LoopGradient.Dataflow do
  @moduledoc false
  # What the values in a loop's body are and what they depend on. Both questions look through inner
  # loops and branches, one result at a time, since those carry much state that they do not touch.

  alias Nx.Defn.Expr
  alias Nx.Tensor, as: T
  alias Rexla.Idioms.LoopGradient.{Effects, Loop}
  alias Rexla.Tree

  @typep tensor :: Rexla.Value.tensor()

  @doc "A function that gives, for a node under `roots`, the earliest node known to have its value."
  @spec origins([tensor()]) :: (tensor() -> tensor())
  def origins(roots) do
    known =
      roots
      |> Tree.nodes(:scope)
      |> Enum.reverse()
      |> Enum.reduce(%{}, fn node, known ->
        with {tuple, position} <- result(node),
             %T{} = origin <- passed_through(tuple, position, known) do
          Map.put(known, node.data.id, origin)
        else
          nil -> with_invariants(known, node)
        end
      end)

    &Map.get(known, &1.data.id, &1)
  end

  @doc "The positions of the state that every iteration leaves as it is."
  @spec invariants(Loop.t()) :: [non_neg_integer()]
  def invariants(loop) do
    origin = origins(loop.body)

    for {{parameter, next}, position} <- Enum.with_index(Enum.zip(loop.parameters, loop.body)),
        origin.(next).data.id == parameter.data.id,
        do: position
  end

  @doc """
  The positions of the state that `roots` read, and of all the state that must be carried through the
  loop to compute those.
  """
  @spec reads(Loop.t(), [tensor()]) :: {[non_neg_integer()], [non_neg_integer()]}
  def reads(loop, roots) do
    memo = %{effects?: Effects.any?(roots ++ loop.body)}
    {read, memo} = positions(loop, roots, memo)
    {read, elem(closure(loop, read, memo), 0)}
  end

  # A node that is one result of a loop, a branch or metadata, as that and the result's position.
  defp result(%T{type: {:tuple, _}}), do: nil

  defp result(%T{data: %Expr{op: :elem, args: [%T{data: %Expr{op: op}} = tuple, position]}})
       when op in [:while, :cond, :metadata],
       do: {tuple, position}

  defp result(%T{data: %Expr{op: op}} = node) when op in [:while, :cond, :metadata], do: {node, 0}
  defp result(_node), do: nil

  defp with_invariants(known, %T{data: %Expr{op: :while, id: id}} = node),
    do: Map.put(known, {:invariants, id}, invariants(Loop.new(node)))

  defp with_invariants(known, _node), do: known

  defp passed_through(%T{data: %Expr{op: :while, id: id}} = node, position, known) do
    if position in Map.get(known, {:invariants, id}, []) do
      initial = Enum.at(Loop.initial(node), position)
      Map.get(known, initial.data.id, initial)
    end
  end

  defp passed_through(node, position, known) do
    origins = for value <- alternatives(node, position), do: Map.get(known, value.data.id, value)
    if match?([_], Enum.uniq_by(origins, & &1.data.id)), do: hd(origins)
  end

  defp alternatives(%T{data: %Expr{op: :metadata, args: [inner, _]}}, position),
    do: [Expr.tensor(Enum.at(Tree.leaves(inner), position))]

  defp alternatives(%T{data: %Expr{op: :cond, args: [clauses, last]}}, position),
    do: for({_, branch} <- [{true, last} | clauses], do: Enum.at(Tree.leaves(branch), position))

  defp closure(loop, positions, memo) do
    {more, memo} = positions(loop, Enum.map(positions, &Enum.at(loop.body, &1)), memo)

    if more -- positions == [],
      do: {positions, memo},
      else: closure(loop, Enum.sort(Enum.uniq(positions ++ more)), memo)
  end

  defp positions(loop, roots, memo) do
    {ids, memo} = parameters(roots, memo)
    {for({id, position} <- Enum.with_index(Loop.id(loop)), id in ids, do: position), memo}
  end

  # The ids of the parameters that nodes depend on.
  defp parameters(nodes, memo) do
    Enum.reduce(nodes, {MapSet.new(), memo}, fn %T{data: %Expr{id: id}} = node, {all, memo} ->
      {ids, memo} = if is_map_key(memo, id), do: {memo[id], memo}, else: dependencies(node, memo)
      {MapSet.union(all, ids), Map.put(memo, id, ids)}
    end)
  end

  defp dependencies(%T{data: %Expr{op: :parameter, id: id}}, memo), do: {MapSet.new([id]), memo}

  defp dependencies(node, memo) do
    # A call to the host is made whichever results are used.
    case if(not memo.effects?, do: result(node)) do
      nil ->
        parameters(Tree.operands(node, :scope), memo)

      {%T{data: %Expr{op: :while}} = inner, position} ->
        loop = Loop.new(inner)
        {tested, memo} = positions(loop, [loop.condition], memo)
        {needed, memo} = closure(loop, Enum.uniq([position | tested]), memo)
        initial = Loop.initial(inner)
        parameters(Enum.map(needed, &Enum.at(initial, &1)), memo)

      {%T{data: %Expr{op: :cond, args: [clauses, _]}} = branch, position} ->
        parameters(Enum.map(clauses, &elem(&1, 0)) ++ alternatives(branch, position), memo)

      {metadata, position} ->
        parameters(alternatives(metadata, position), memo)
    end
  end
end
