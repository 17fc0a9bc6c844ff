defmodule Rexla.Kino.Lanes do
  @moduledoc false
  # Lays out the edges of a list as a history of commits is drawn. Each row has a dot in a lane, and
  # keeps that lane down to its last reader, so no edge runs through a dot that is not its own.
  #
  # A backward pass reads hundreds of values from far above. Then the longest edges are left out,
  # until the rest fit. Edges of at most `@max_lanes` rows always do, so this ends.

  @max_lanes 10

  @type row :: non_neg_integer()
  @type edge :: {from :: row(), to :: row()}

  @doc "The lane of each of `rows`, which are in order, and those of `edges` that are drawn."
  @spec assign([row()], [edge()]) :: {%{row() => non_neg_integer()}, [edge()]}
  def assign(rows, edges) do
    longest = Enum.max([0 | for({from, to} <- edges, do: to - from)])
    lanes = lanes(rows, edges)

    if Enum.all?(Map.values(lanes), &(&1 < @max_lanes)),
      do: {lanes, edges},
      else: assign(rows, for({from, to} <- edges, to - from <= longest * 0.75, do: {from, to}))
  end

  # `ends` has the row at which each lane comes free.
  defp lanes(rows, edges) do
    readers = Enum.group_by(edges, &elem(&1, 0), &elem(&1, 1))

    {lanes, _ends} =
      Enum.map_reduce(rows, %{}, fn row, ends ->
        lane = Enum.find(0..map_size(ends), &(Map.get(ends, &1, row) <= row))
        {{row, lane}, Map.put(ends, lane, Enum.max(Map.get(readers, row, [row])))}
      end)

    Map.new(lanes)
  end
end
