defmodule Rexla.Kino.Rows do
  @moduledoc false
  # The rows of a diagram: a folded flow as one numbered list, in the order in which it runs.

  alias Rexla.Explanation.{Flow, Folding}

  # A model's weights would bury its kernels, so more inputs than this share a row and have no edges.
  @max_inputs 4

  @typedoc """
  `:number` is `nil` for a row that only heads others. `:frames` has the kinds of the steps around
  the row, outermost first. Each of `:reads` has the numbers of its makers.
  """
  @type t :: %{
          number: pos_integer() | nil,
          kind: Flow.kind() | :inputs | :do | :else,
          frames: [Flow.kind()],
          reads: [{[pos_integer() | :input | :constant], Flow.spec() | nil}],
          results: [Flow.spec()],
          layers: [String.t()]
        }

  @spec new(Flow.plan()) :: [t()]
  def new(plan) do
    rows = plan |> Flow.steps() |> Folding.fold() |> gather_inputs() |> flatten([])
    ids = for %{id: id} <- rows, id, do: id
    numbers = ids |> Enum.with_index(1) |> Map.new() |> Map.put(:constant, :constant)

    for row <- rows do
      reads =
        for {makers, spec} <- row.reads, uniq: true do
          {makers |> Enum.map(&Map.get(numbers, &1, :input)) |> Enum.uniq(), spec}
        end

      %{
        number: numbers[row.id],
        kind: row.kind,
        frames: row.frames,
        reads: reads,
        results: row.results,
        layers: row.layers
      }
    end
  end

  defp gather_inputs(steps) do
    case Enum.split_while(steps, &(&1.kind == :input)) do
      {inputs, _} when length(inputs) <= @max_inputs ->
        steps

      {inputs, rest} ->
        [%{heading(:inputs) | results: Enum.flat_map(inputs, & &1.results)} | rest]
    end
  end

  defp flatten(steps, frames) do
    Enum.flat_map(steps, fn
      %{blocks: []} = step ->
        [Map.put(step, :frames, frames)]

      %{kind: kind, blocks: blocks} = step ->
        between = [heading(if kind == :cond, do: :else, else: :do)]
        inside = blocks |> Enum.intersperse(between) |> Enum.concat()
        flatten([%{step | blocks: []} | inside], frames ++ [kind])
    end)
  end

  defp heading(kind), do: %{id: nil, kind: kind, reads: [], results: [], layers: [], blocks: []}
end
