defmodule Bench.Cliffs.Search do
  @moduledoc """
  Measures each case with a meter, `Clock` or `Counters`, and prints those far over their bound.
  The status is 1 if Rexla fails on a case, and 2 for wrong use. A cliff is no failure.
  """

  alias Bench.Cliffs.{Case, Clock, Counters}

  @usage "usage: scripts/bench cliffs [FILTER...] [--seed N] [--count N | --case N] [--explain]"
  @switches [seed: :integer, count: :integer, case: :integer, explain: :boolean]

  @cliff 10
  @worst 50

  # Tens of thousands of times the largest bound.
  @patience_seconds 20

  @spec main([String.t()]) :: :ok
  def main(argv) do
    options = parse(argv)
    module = if options.profile, do: Counters, else: Clock
    meter = module.new()
    IO.puts("Seed #{options.seed} on #{module.describe(meter)}")

    glances =
      for number <- options.numbers,
          kase = Case.draw(options.seed, number, module.limits()),
          options.filters == [] or String.contains?(Case.text(kase), options.filters),
          do: {kase, measure(meter, kase, :glance)}

    if glances == [],
      do: refuse("no case has any of the words #{Enum.join(options.filters, ", ")}")

    # By now, whatever disturbed a first timing has probably passed.
    results = for {kase, glance} <- glances, do: {kase, confirm(meter, kase, glance)}

    for {kase, outcome} <- Enum.sort_by(results, &rank/1),
        options.case != nil or not match?({:ok, {ratio, _}} when ratio <= @cliff, outcome),
        do: show(kase, outcome, module, options)

    summary(results)
    if Enum.any?(results, &match?({_, {:error, _}}, &1)), do: System.halt(1), else: :ok
  end

  defp parse(argv) do
    with {switches, filters, []} <- OptionParser.parse(argv, strict: @switches),
         {count, only} when count > 0 <- {switches[:count] || 2000, switches[:case]} do
      %{
        seed: switches[:seed] || :rand.uniform(1_000_000),
        numbers: if(only, do: [only], else: 1..count),
        case: only,
        filters: filters,
        explain: only != nil or switches[:explain] == true,
        profile: System.get_env("REXLA_SIM_PROFILE")
      }
    else
      _ -> refuse(@usage)
    end
  end

  @spec refuse(String.t()) :: no_return()
  defp refuse(message) do
    IO.puts(:stderr, message)
    System.halt(2)
  end

  # In a process of its own, which can be stopped, and whose end frees the case's tensors.
  defp measure(%module{} = meter, kase, care) do
    task =
      Task.async(fn ->
        try do
          {:ok, module.measure(meter, kase, care)}
        rescue
          error -> {:error, Exception.message(error)}
        end
      end)

    case Task.yield(task, @patience_seconds * 1000) || Task.shutdown(task, :brutal_kill) do
      {:ok, outcome} -> outcome
      nil -> {:error, "it was stopped after #{@patience_seconds} s"}
    end
  end

  defp confirm(%Clock{} = meter, kase, {:ok, {ratio, _} = first}) when ratio > @cliff do
    with {:ok, second} <- measure(meter, kase, :again), do: {:ok, min(first, second)}
  end

  defp confirm(_meter, _kase, outcome), do: outcome

  defp rank({_kase, {:ok, {ratio, _}}}), do: {1, -ratio}
  defp rank({kase, {:error, _}}), do: {0, kase.number}

  defp show(kase, outcome, module, options) do
    verdict =
      case outcome do
        {:ok, {ratio, words}} -> "#{Float.round(ratio, 1)}x: #{words}"
        {:error, why} -> "FAILED: #{why}"
      end

    gpu = if options.profile, do: "scripts/with-gpu #{options.profile} "
    IO.puts("\n#{verdict}\n  #{Case.text(kase)}")
    IO.puts("  #{gpu}scripts/bench cliffs --seed #{options.seed} --case #{kase.number}")

    if options.explain and match?({:ok, _}, outcome),
      do: IO.puts(String.replace(module.explain(kase), ~r/^/m, "    "))
  end

  defp summary(results) do
    ratios = for {_, {:ok, {ratio, _}}} <- results, do: ratio
    cliffs = for {kase, {:ok, {ratio, _}}} <- results, ratio > @cliff, do: {kase, ratio}
    kinds = Enum.group_by(cliffs, &Case.kind(elem(&1, 0)), &elem(&1, 1))
    IO.puts("")

    for {kind, ratios} <- Enum.sort_by(kinds, &{-length(elem(&1, 1)), elem(&1, 0)}),
        do:
          IO.puts(
            "#{String.pad_leading("#{length(ratios)}", 4)}  #{kind}, up to #{round(Enum.max(ratios))}x"
          )

    share = Float.round(100 * length(cliffs) / length(results), 1)
    median = if ratios != [], do: " The median is #{Float.round(Bench.median(ratios), 1)} times."

    IO.puts(
      "\nOf #{length(results)} cases, #{length(cliffs)} (#{share}%) are over #{@cliff} times their " <>
        "bound, #{Enum.count(ratios, &(&1 > @worst))} are over #{@worst} times, and " <>
        "#{length(results) - length(ratios)} failed.#{median}"
    )
  end
end
