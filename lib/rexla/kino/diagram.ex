defmodule Rexla.Kino.Diagram do
  @moduledoc false
  # An explanation as a diagram: a row for each launch, with the edges between them beside it.
  #
  # A free layout of hundreds of boxes cannot be read, and a list can, at any length. The edges are
  # one drawing beside all rows, so each row is given its height here and never grows.

  alias Rexla.{Buffer, Explanation, Format}
  alias Rexla.Kino.{HTML, Kernels, Lanes, Rows}

  @max_rows 2000
  @row_height 44
  @low_row_height 28
  @lane_width 12

  @spec view(Explanation.t()) :: HTML.t()
  def view(explanation) do
    kernels = Enum.with_index(explanation.kernels, &Map.put(&1, :position, &2))
    {rows, more} = explanation.plan |> Rows.new() |> HTML.first(@max_rows, "rows")
    most = Enum.max([0 | Enum.map(kernels, &Kernels.traffic/1)])
    context = %{kernels: List.to_tuple(kernels), max_traffic: most}
    {drawing, all_drawn?} = edges(rows, context)

    [
      figures(explanation),
      {:div, [class: "scroll diagram"],
       [drawing, {:div, [class: "list"], Enum.map(rows, &row(&1, context))}]},
      more,
      legend(all_drawn?),
      kernels != [] and table(kernels)
    ]
  end

  defp figures(%{kernels: kernels, bytes_copied_in_loops: copied} = explanation) do
    total = fn each -> Enum.sum_by(kernels, &(each.(&1) * &1.launches)) end
    once = if Enum.any?(kernels, &(&1.launches_in_loops > 0)), do: ", loops once", else: ""

    HTML.figures(
      [
        {length(kernels), Format.noun(length(kernels), "kernel")},
        {explanation.launches, Format.noun(explanation.launches, "launch") <> once},
        {Format.bytes(total.(&Kernels.traffic/1)), "read and written" <> once},
        {Format.count(total.(& &1.flops), "FLOP"), "arithmetic" <> once},
        {Format.bytes(explanation.peak_bytes), "peak memory"}
      ] ++ if(copied > 0, do: [{Format.bytes(copied), "copied in each iteration"}], else: [])
    )
  end

  defp legend(all_drawn?) do
    HTML.note([
      [{:i, [class: "key read"], []}, "read", {:i, [class: "key written"], []}, "written"],
      {:span, [class: "aside"],
       [
         "Rows run from the top.",
         not all_drawn? and " The longest edges are named and not drawn."
       ]}
    ])
  end

  defp table(kernels) do
    table =
      kernels
      |> Enum.sort_by(&(Kernels.traffic(&1) * &1.launches), :desc)
      |> Kernels.table([
        {"launches", "number", & &1.launches},
        {"reads", "number", &Format.bytes(&1.bytes_read)},
        {"writes", "number", &Format.bytes(&1.bytes_written)},
        {"FLOP", "number", &Format.count(&1.flops)}
      ])

    {:details, [class: "more"], [{:summary, [], "Kernels by traffic, with their code"}, table]}
  end

  ## Rows

  defp row(row, context) do
    {chip, title, traffic} = describe(row, context)
    reads = reads(row)
    results = Enum.map_join(row.results, ", ", &Format.tensor/1)

    text = [
      {:div, [title: title], [chip, Kernels.layers(row.layers), title]},
      reads != "" and {:div, [class: "reads", title: reads], ["← ", reads]}
    ]

    {:div, [class: "row", style: "height:#{height(row)}px"],
     [
       {:span, [class: "step"], row.number},
       for(frame <- row.frames, do: {:i, [class: "frame #{class(frame, context)}"], []}),
       {:div, [class: "text"], text},
       row.number && {:span, [class: "shape", title: results], Format.tensors(row.results)},
       row.number && {:div, [class: "traffic"], traffic}
     ]}
  end

  defp describe(%{kind: {kind, position}}, context) when kind in [:kernel, :update] do
    kernel = elem(context.kernels, position)
    parts = [{kernel.bytes_read, "read"}, {kernel.bytes_written, "written"}]
    bytes = "#{Format.bytes(kernel.bytes_read)} → #{Format.bytes(kernel.bytes_written)}"
    title = if(kind == :update, do: "update: ", else: "") <> Kernels.ops(kernel)
    {Kernels.chip(kernel, position), title, [bytes, HTML.meter(parts, context.max_traffic)]}
  end

  defp describe(row, context) do
    {label, title} = words(row)
    size = row.results != [] and size(row)
    {{:span, [class: "chip #{class(row.kind, context)}"], label}, title, size}
  end

  defp words(%{kind: :input}), do: {"input", nil}
  defp words(%{kind: :inputs} = row), do: {"#{length(row.results)} inputs", size(row)}
  defp words(%{kind: :output}), do: {"output", nil}
  defp words(%{kind: :host_call}), do: {"call", "to Elixir"}

  defp words(%{kind: {:collective, name, bytes}}),
    do: {name, "#{Format.bytes(bytes)} from other devices"}

  defp words(%{kind: {:copies, count}}), do: {"× #{count}", "in a row; the first is shown"}
  defp words(%{kind: {:repeat, iterations}}), do: {"loop", Format.plural(iterations, "iteration")}
  defp words(%{kind: :cond}), do: {"if", nil}
  defp words(%{kind: kind}) when kind in [:while, :do, :else], do: {kind, nil}

  defp size(row), do: row.results |> Enum.sum_by(&Buffer.bytes/1) |> Format.bytes()

  # Rows come first, so that a long list of weights is what gets cut short.
  defp reads(row) do
    {inputs, others} = Enum.split_with(row.reads, &match?({[:input], {_, _}}, &1))
    makers = others |> Enum.map(&elem(&1, 0)) |> Enum.sort() |> Enum.dedup()
    rows = Enum.map_join(makers, ", ", &Enum.join(&1, " or "))
    types = Enum.map_join(inputs, ", ", &Format.tensor(elem(&1, 1)))
    inputs = if inputs == [], do: "", else: "#{Format.noun(length(inputs), "input")} #{types}"
    [rows, inputs] |> Enum.reject(&(&1 == "")) |> Enum.join(" · ")
  end

  defp class({kind, position}, context) when kind in [:kernel, :update],
    do: elem(context.kernels, position).skeleton

  defp class({:copies, _}, _context), do: "copies"
  defp class({:repeat, _}, _context), do: "loop"
  defp class(kind, _context) when kind in [:while, :do], do: "loop"
  defp class(kind, _context) when kind in [:cond, :else], do: "branch"
  defp class(_kind, _context), do: "outside"

  defp height(row),
    do: if(row.number && row.kind != :input, do: @row_height, else: @low_row_height)

  ## Edges

  defp edges(rows, context) do
    {placed, bottom} = Enum.map_reduce(rows, 0, &{{&1, &2 + div(height(&1), 2)}, &2 + height(&1)})
    placed = Enum.filter(placed, fn {row, _y} -> row.number end)

    edges =
      for {row, _} <- placed,
          {makers, _} <- row.reads,
          from <- makers,
          is_integer(from),
          uniq: true,
          do: {from, row.number}

    {lanes, drawn} = Lanes.assign(for({row, _} <- placed, do: row.number), edges)

    dots =
      Map.new(placed, fn {row, y} ->
        {row.number, {x(lanes[row.number]), y, class(row.kind, context)}}
      end)

    width = x(Enum.max(Map.values(lanes)) + 1)

    shapes = [
      for({from, to} <- drawn, do: edge(dots[from], dots[to])),
      for({_, {x, y, class}} <- dots, do: {:circle, [class: class, cx: x, cy: y, r: 4.5], []})
    ]

    {{:svg, [width: width, height: bottom, "aria-hidden": true], shapes}, drawn == edges}
  end

  # Down the maker's lane, and round a corner to the reader's dot.
  defp edge({x, y, class}, {to_x, to_y, _}) do
    corner = x + max(-@lane_width, min(to_x - x, @lane_width))
    path = "M#{x} #{y}V#{to_y - @lane_width}Q#{x} #{to_y} #{corner} #{to_y}H#{to_x}"
    {:path, [class: class, d: path], []}
  end

  defp x(lane), do: (lane + 1) * @lane_width
end
