defmodule Rexla.Kino.Profile do
  @moduledoc false
  # A profile: when each kernel ran, and a table of them, the slowest first.

  alias Rexla.Format
  alias Rexla.Kino.{HTML, Kernels}

  # Launches that start in the same of this many parts of the timeline are drawn as one.
  @parts 600
  @max_layers 100

  @spec view(Rexla.Profile.t()) :: HTML.t()
  def view(profile) do
    [
      HTML.figures([
        {Format.client(profile.client), profile.client.description},
        {Format.duration(profile.time), "in all"},
        {Format.duration(profile.kernel_time), "in kernels"},
        {Enum.sum_by(profile.kernels, & &1.runs), "launches"}
      ]),
      profile.spans != [] and timeline(profile),
      profile.kernels != [] and table(profile),
      profile.layers != [] and layers(profile)
    ]
  end

  defp timeline(profile) do
    kernels = Map.new(profile.kernels, &{&1.position, &1})
    {first, last} = extent(profile.spans)
    whole = max(last - first, 1.0e-3)

    spans = Enum.zip_with(profile.spans, profile.origins, &Tuple.insert_at(&1, 3, &2.layers))

    marks =
      for spans <- Enum.chunk_by(spans, &floor((elem(&1, 1) - first) / whole * @parts)) do
        {position, _, time, layers} = Enum.max_by(spans, &elem(&1, 2))
        {{from, to}, kernel} = {extent(spans), kernels[position]}

        style =
          "left:#{HTML.percent(from - first, whole)};width:#{HTML.percent(to - from, whole)}"

        title =
          "#{kernel.skeleton} ##{position}, #{Format.duration(time)}: #{Kernels.ops(kernel)}" <>
            if(layers == [], do: "", else: " in #{Format.layers(layers)}")

        {:i, [class: kernel.skeleton, style: style, title: title], []}
      end

    [
      {:div, [class: "timeline"], marks},
      {:p, [class: "note axis"], [{:span, [], "0"}, {:span, [], Format.duration(last - first)}]}
    ]
  end

  defp extent(spans) do
    {starts, ends} = Enum.unzip(for it <- spans, do: {elem(it, 1), elem(it, 1) + elem(it, 2)})
    {Enum.min(starts), Enum.max(ends)}
  end

  defp layers(%{layers: [slowest | _] = layers}) do
    {shown, more} = HTML.first(layers, @max_layers, "layers")

    rows =
      for %{names: names, runs: runs, time: time} <- shown do
        meter = HTML.meter([{time, "read"}], slowest.time)
        [Kernels.layers(names), runs, Format.duration(time), meter]
      end

    headings = [{"layers", "wide"}, {"runs", "number"}, {"time", "number"}, {"", "share"}]

    {:details, [class: "more"],
     [{:summary, [], "Time by layer"}, HTML.table(headings, rows), more]}
  end

  defp table(%{kernels: [slowest | _] = kernels}) do
    Kernels.table(kernels, [
      {"runs", "number", & &1.runs},
      {"time", "number", &Format.duration(&1.time)},
      {"", "share", &HTML.meter([{&1.time, &1.skeleton}], slowest.time)},
      {"GB/s", "number", &Format.rate(&1.gb_per_s)},
      {"GFLOP/s", "number", &Format.rate(&1.gflop_per_s)}
    ])
  end
end
