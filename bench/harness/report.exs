defmodule Bench.Report do
  @moduledoc """
  All that a run prints. A tiny run computes every figure, as a rehearsal, and shows none. The
  simulator is refused any other kind of run.
  """

  alias Bench.{Options, Side, Target}

  @program_columns [-36, 10, 10, 7, 13, 10, 7]
  @table [-58, 18, 18]
  @relations %{at_least: ">=", at_most: "<=", below: "<"}

  @spec header(%{atom() => pid()}, map() | nil, Options.t()) :: :ok
  def header(sides, saved, options) do
    sides
    |> Map.take([:rexla | Side.peers()])
    |> Enum.sort_by(&(elem(&1, 0) != :rexla))
    |> Task.async_stream(fn {name, side} -> {name, Side.ask(side, :describe)} end,
      timeout: :infinity
    )
    |> Enum.to_list()
    |> Enum.each(fn {:ok, {name, reply}} -> describe(name, reply, options) end)

    if options.suite != :gpu, do: IO.puts("Threads for each side: #{options.threads}")
    if options.suite == :cpu, do: IO.puts("Seed of the shapes: #{options.seed}")
    if saved, do: IO.puts(saved_notice(options) <> " It is from #{saved["date"]}.")

    heading(options)
  end

  @doc "Prints the last of `results`."
  @spec row(Target.results(), Options.t()) :: :ok
  def row(results, options) do
    %{row: row} = result = List.last(results)
    status = status(result)
    lines = figures(result, results, shown(options))

    if options.tiny,
      do: IO.puts(line([row.name], columns([])) <> "  " <> status),
      else: IO.puts(Enum.join([hd(lines) <> "  " <> status | tl(lines)], "\n"))

    Enum.each(result.faults ++ result.notes, &IO.puts("    " <> &1))
  end

  @spec targets([Target.t()], [Bench.Row.t()], Target.results(), Options.t()) :: :ok
  def targets(targets, rows, results, options) do
    IO.puts("\n" <> line(["", "target", "measured"], @table))

    for %{bound: {relation, bound}, unit: unit} = target <- targets do
      {figure, verdict} = Target.judge(target, rows, results)
      {figure, verdict} = if options.tiny, do: {nil, "not measured"}, else: {figure, verdict}
      wanted = "#{@relations[relation]} #{bound}#{unit}"
      IO.puts(line([target.label, wanted, number(figure, unit)], @table) <> "  " <> verdict)
    end

    if options.against, do: IO.puts(saved_notice(options))
    :ok
  end

  @doc "Says how the run went, and returns whether it passed. A missed target is no failure."
  @spec verdict(Target.results()) :: boolean()
  def verdict(results) do
    counts = results |> Enum.frequencies_by(&status/1) |> Enum.sort()
    IO.puts("\nRows: " <> Enum.map_join(counts, ", ", fn {status, n} -> "#{status} #{n}" end))
    Enum.all?(results, &(&1.faults == []))
  end

  defp heading(%{tiny: true}),
    do: IO.puts("Tiny sizes, under the full ones' names. Nothing is measured.\n")

  defp heading(%{suite: :programs}) do
    IO.puts(
      "Medians. The peer is JAX, or scikit-learn for Scholar. A ratio is its time over Rexla's.\n"
    )

    IO.puts(line(["", "Rexla", "peer", "ratio", "first call", "peer", "ratio"], @program_columns))
  end

  defp heading(options) do
    sides = shown(options)
    IO.puts("Medians. The ratio is the fastest peer's time over Rexla's. The rate is Rexla's.\n")
    labels = ["" | Enum.map(sides, &Side.label/1)] ++ ["ratio", "rate", "of peak"]
    IO.puts(line(labels, columns(sides)))
  end

  # The sides that have a column.
  defp shown(%{suite: :models}), do: [:rexla, :torch] ++ Side.runtimes() ++ [:llama_cpp]
  defp shown(_options), do: [:rexla, :jax, :torch]

  defp columns(sides),
    do: [-52 | Enum.map(sides, &max(String.length(Side.label(&1)) + 2, 10))] ++ [7, 15, 8]

  defp describe(name, {:ok, %{"text" => text} = reply}, options) do
    if reply["simulated"] == true and not options.tiny,
      do: Options.refuse("Rexla #{text} is simulated, so it cannot be timed. Pass --tiny.")

    IO.puts("#{Side.label(name)} #{text}#{if reply["simulated"], do: ", simulated"}")
  end

  defp describe(:rexla, {_, why}, _options), do: Options.refuse("Rexla cannot start: #{why}")
  defp describe(name, {_, why}, _options), do: IO.puts("#{Side.label(name)} is missing: #{why}")

  defp saved_notice(options),
    do:
      "For tuning only: the peers did not run, and their figures are those of #{options.against}."

  defp status(%{faults: [_ | _]}), do: "FAILED"
  defp status(%{checked: true}), do: "agrees"
  defp status(_result), do: "not compared"

  defp figures(%{row: %{group: :probe} = row} = result, _results, sides) do
    cells = times(row.name, result, :warm, sides) ++ [rate(Target.best_rate(result), row)]
    [line(cells, columns(sides))]
  end

  defp figures(%{row: %{mode: :program, sides: [:rexla, peer]} = row} = result, _results, _) do
    cells =
      Enum.flat_map([:warm, :first], fn which ->
        times = for side <- row.sides, do: duration(Target.seconds(result, side, which))
        times ++ [number(Target.speedup(result, [peer], which), "")]
      end)

    [line([row.name | cells], @program_columns)]
  end

  defp figures(%{row: %{timed: :first} = row} = result, _results, sides),
    do: [line(times(row.name, result, :first, sides), columns(sides))]

  defp figures(%{row: row} = result, results, sides) do
    rates = [rate(Target.rate(result), row), number(Target.percent_of_peak(result, results), "%")]

    first =
      if row.timed == :both, do: [times("  its first call", result, :first, sides)], else: []

    memory = if row.memory, do: [peaks(result, sides)], else: []

    threads =
      for side <- row.sides -- [:rexla | Side.peers()],
          do: ["  " <> Side.label(side), duration(Target.seconds(result, side))]

    lines = [times(row.name, result, :warm, sides) ++ rates] ++ first ++ memory ++ threads
    Enum.map(lines, &line(&1, columns(sides)))
  end

  # PyTorch compiles nothing, so a first call is set against JAX's.
  defp times(name, result, which, sides) do
    peers = if which == :first, do: [:jax], else: Side.peers()
    times = for side <- sides, do: duration(Target.seconds(result, side, which))
    [name | times] ++ [number(Target.speedup(result, peers, which), "")]
  end

  defp peaks(result, sides) do
    sizes = for side <- sides, do: number(Target.ratio(Target.peak(result, side), 1.0e6), " MB")
    ratio = Target.ratio(Target.peak(result, :torch), Target.peak(result, :rexla))
    ["  its peak memory" | sizes] ++ [number(ratio, "")]
  end

  defp duration(nil), do: "-"
  defp duration(seconds) when seconds < 1.0e-3, do: number(seconds * 1.0e6, " us")
  defp duration(seconds) when seconds < 1, do: number(seconds * 1.0e3, " ms")
  defp duration(seconds), do: number(seconds, " s")

  defp rate(nil, _row), do: "-"
  defp rate(rate, %{work: {:bytes, _}}), do: number(rate / 1.0e9, " GB/s")
  defp rate(rate, %{work: {:flops, _}}) when rate < 1.0e12, do: number(rate / 1.0e9, " GFLOP/s")
  defp rate(rate, %{work: {:flops, _}}), do: number(rate / 1.0e12, " TFLOP/s")
  defp rate(rate, %{work: {:tokens, _}}), do: number(rate, " tokens/s")

  defp number(nil, _unit), do: "-"

  defp number(x, unit),
    do:
      :erlang.float_to_binary(x / 1, decimals: Enum.count([0.01, 0.1, 10, 100], &(x < &1))) <>
        unit

  defp line(cells, widths) do
    cells
    |> Enum.zip_with(widths, fn
      cell, width when width < 0 -> String.pad_trailing(cell, -width)
      cell, width -> String.pad_leading(cell, width)
    end)
    |> Enum.join()
  end
end
