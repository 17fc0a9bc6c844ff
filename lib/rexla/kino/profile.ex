defmodule Rexla.Kino.Profile do
  @moduledoc false
  # A profile: when each kernel ran, and a table of them, the slowest first.

  alias Rexla.Format
  alias Rexla.Kino.{HTML, Kernels}

  # Launches that start in the same of this many parts of the timeline are drawn as one.
  @parts 600

  @spec view(Rexla.Profile.t()) :: HTML.t()
  def view(profile) do
    [
      HTML.figures([
        {Format.client(profile.client), profile.client.description},
        {Format.duration(profile.time), "for the call"},
        {Format.duration(profile.kernel_time), "in kernels"},
        {Enum.sum_by(profile.kernels, & &1.runs), "launches"}
      ]),
      profile.spans != [] and timeline(profile),
      profile.kernels != [] and table(profile)
    ]
  end

  defp timeline(profile) do
    kernels = Map.new(profile.kernels, &{&1.position, &1})
    {first, last} = extent(profile.spans)
    whole = max(last - first, 1.0e-3)

    marks =
      for spans <- Enum.chunk_by(profile.spans, &floor((elem(&1, 1) - first) / whole * @parts)) do
        {position, _, time} = Enum.max_by(spans, &elem(&1, 2))
        {{from, to}, kernel} = {extent(spans), kernels[position]}

        style =
          "left:#{HTML.percent(from - first, whole)};width:#{HTML.percent(to - from, whole)}"

        title =
          "#{kernel.skeleton} ##{position}, #{Format.duration(time)}: #{Kernels.ops(kernel)}"

        {:i, [class: kernel.skeleton, style: style, title: title], []}
      end

    [
      {:div, [class: "timeline"], marks},
      {:p, [class: "note axis"], [{:span, [], "0"}, {:span, [], Format.duration(last - first)}]}
    ]
  end

  defp extent(spans) do
    {starts, ends} = Enum.unzip(for {_, start, time} <- spans, do: {start, start + time})
    {Enum.min(starts), Enum.max(ends)}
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
