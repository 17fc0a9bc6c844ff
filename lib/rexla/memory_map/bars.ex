defmodule Rexla.MemoryMap.Bars do
  @moduledoc false
  # Regions as bars of a fixed number of cells, however many spans they have. A cell with one used
  # byte is never drawn as free, since that byte is what keeps a region from going back.

  alias Rexla.{Format, MemoryMap}

  @type cell :: :used | :mixed | :free

  @typedoc "`:count` regions that are alike in everything. The other numbers are those of one."
  @type t :: %{
          pool: atom(),
          count: pos_integer(),
          bytes: pos_integer(),
          used: non_neg_integer(),
          buffers: non_neg_integer(),
          cells: [cell()]
        }

  @characters %{used: "█", mixed: "▒", free: "·"}

  @spec new([MemoryMap.region()], pos_integer()) :: [t()]
  def new(regions, cells) do
    counts = Enum.frequencies(regions)

    for region <- Enum.uniq(regions) do
      used = for {true, _, _} = span <- region.spans, do: span

      %{
        pool: region.pool,
        count: counts[region],
        bytes: region.bytes,
        used: Enum.sum_by(used, &elem(&1, 1)),
        buffers: Enum.sum_by(used, &elem(&1, 2)),
        cells: cells(region, cells)
      }
    end
  end

  @doc ~S'The size of a bar, such as "3 × 2.00 MiB".'
  @spec size(t()) :: String.t()
  def size(%{count: 1} = bar), do: Format.bytes(bar.bytes)
  def size(bar), do: "#{bar.count} × #{Format.bytes(bar.bytes)}"

  @spec contents(t()) :: String.t()
  def contents(%{used: 0}), do: "empty"
  def contents(bar), do: "#{Format.bytes(bar.used)} in #{Format.plural(bar.buffers, "buffer")}"

  @spec text(MemoryMap.t(), non_neg_integer() | :infinity) :: String.t()
  def text(map, limit) do
    summary =
      "#{Format.client(map.client)}: #{Format.bytes(map.allocated)} allocated of " <>
        "#{Format.bytes(map.reserved)} reserved, peak #{Format.bytes(map.peak)}"

    row = &[&1.pool, size(&1), Enum.map_join(&1.cells, fn c -> @characters[c] end), contents(&1)]
    rows = map.regions |> new(32) |> Enum.map(row)

    Enum.join(
      [summary | rows |> Format.table(~w(left right left left)a) |> Format.first(limit)],
      "\n"
    )
  end

  # Lengths are multiplied by the number of cells, so that a cell is a whole `region.bytes` long.
  defp cells(region, count) do
    spans = for {used?, bytes, _} <- region.spans, do: {used?, bytes * count}

    {cells, _} =
      Enum.map_reduce(1..count, spans, fn _, spans -> cell(spans, region.bytes, nil) end)

    cells
  end

  defp cell(spans, 0, cell), do: {cell, spans}

  defp cell([{used?, length} | spans], room, cell) do
    own = if used?, do: :used, else: :free
    cell = if cell in [nil, own], do: own, else: :mixed

    if length > room,
      do: {cell, [{used?, length - room} | spans]},
      else: cell(spans, room - length, cell)
  end
end
