defmodule Rexla.Idioms.LoopGradient.Sharing do
  @moduledoc false
  # A forward sweep ends in the same state as the loop that it records, so the program can take the
  # loop's results from it. Its tape then lives until the backward sweep, which limits how many do so.

  alias Nx.Defn.Expr
  alias Nx.Tensor, as: T
  alias Rexla.Idioms.LoopGradient.{Effects, Loop, Tape}
  alias Rexla.Tree

  @typep tensor :: Rexla.Value.tensor()

  @doc "Notes on a full tape that the sweep which gave it ran all of `loop`."
  @spec offer(Tape.t(), Loop.t()) :: Tape.t()
  def offer({}, _loop), do: {}

  def offer(tape, loop) do
    note = %{__MODULE__ => {Loop.id(loop), Tape.bytes(Tuple.to_list(tape))}}
    put_elem(tape, 0, Expr.metadata(elem(tape, 0), note))
  end

  @doc "Replaces loops outside any branch with their sweeps, as far as the tapes fit in `bytes`."
  @spec rewrite([tensor()], pos_integer()) :: [tensor()]
  def rewrite(roots, bytes) do
    nodes = Tree.nodes(roots, :scope)
    offers = Map.new(Enum.flat_map(nodes, &offered/1))
    depths = if offers != %{}, do: Tree.depths(roots)

    {replacements, _bytes} =
      for %T{data: %Expr{op: :while, id: id}} = node <- nodes,
          loop = Loop.new(node),
          {final, size} <- List.wrap(offers[{Loop.id(loop), ids(Loop.initial(node))}]),
          depths[id] == 0 and not Effects.any?([loop.condition | loop.body]),
          reduce: {%{}, bytes} do
        {chosen, left} when size > left -> {chosen, left}
        {chosen, left} -> {Map.put(chosen, id, stand_in(node, final)), left - size}
      end

    Tree.substitute_recursively(roots, :scope, replacements)
  end

  # A sweep carries its index and its count, then the loop's state, and then the tape.
  defp offered(%T{data: %Expr{op: :metadata, args: [rows, %{__MODULE__ => {id, bytes}}]}}) do
    [sweep, _position] = rows.data.args
    initial = Loop.initial(sweep)
    final = Tuple.to_list(Expr.tuple(sweep, initial))
    [initial, final] = Enum.map([initial, final], &Enum.slice(&1, 2, length(id)))
    [{{id, ids(initial)}, {final, bytes}}]
  end

  defp offered(_node), do: []

  defp stand_in(%T{type: {:tuple, _}} = node, final),
    do: Tree.metadata_like(node, List.to_tuple(final), %{})

  defp stand_in(_node, [only]), do: only

  defp ids(nodes), do: Enum.map(nodes, & &1.data.id)
end
