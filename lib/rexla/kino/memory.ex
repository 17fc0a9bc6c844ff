defmodule Rexla.Kino.Memory do
  @moduledoc false
  # A device's regions. Their sizes differ a thousandfold, so each bar has the whole width, and one
  # bar above them shows them all to scale.

  alias Rexla.{Format, MemoryMap}
  alias Rexla.Kino.HTML
  alias Rexla.MemoryMap.Bars

  @cells 480
  @max_bars 200

  @pools %{
    small: "For small buffers",
    medium: "For medium buffers",
    large: "For large buffers",
    kept: "Preallocated",
    apart: "For one buffer each",
    arenas: "For temporaries"
  }

  @spec view(MemoryMap.t()) :: HTML.t()
  def view(map) do
    bars = Bars.new(map.regions, @cells)
    {shown, more} = HTML.first(bars, @max_bars, "bars")

    [
      HTML.figures([
        {Format.client(map.client), map.client.description},
        {Format.bytes(map.allocated), "allocated"},
        {Format.bytes(map.reserved),
         "reserved in #{Format.plural(length(map.regions), "region")}"},
        {Format.bytes(map.peak), "peak"},
        {Format.bytes(map.largest_free_block), "largest free block"}
      ]),
      if(bars == [],
        do: HTML.note("Rexla holds no memory on this device."),
        else: [
          {:div, [class: "overview"],
           ["All, to scale", HTML.meter(Enum.flat_map(bars, &parts/1), map.reserved)]},
          {:div, [class: "scroll"], shown |> Enum.chunk_by(& &1.pool) |> Enum.map(&pool/1)},
          more,
          legend()
        ]
      )
    ]
  end

  defp parts(bar),
    do: [{bar.count * bar.used, "used"}, {bar.count * (bar.bytes - bar.used), "free"}]

  defp pool([%{pool: pool} | _] = bars),
    do: [{:h4, [], Map.get(@pools, pool, pool)}, Enum.map(bars, &bar/1)]

  defp bar(bar) do
    runs = for [cell | _] = run <- Enum.chunk_by(bar.cells, & &1), do: {length(run), "#{cell}"}

    {:div, [class: "region"],
     [{:b, [], Bars.size(bar)}, HTML.meter(runs, @cells), {:span, [], Bars.contents(bar)}]}
  end

  defp legend do
    keys = [used: "used", mixed: "used in part", free: "free"]

    HTML.note([
      for({class, text} <- keys, do: [{:i, [class: "key #{class}"], []}, text]),
      {:span, [class: "aside"], "Each bar is a region. Only an empty one can go back."}
    ])
  end
end
