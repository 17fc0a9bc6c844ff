# Whole models with the backend alone, beside the same functions compiled: time and peak memory.
# Run it with `scripts/bench eager [FILTER...]`. The weights are random, so nothing is downloaded.

Code.require_file("support.exs", __DIR__)
Code.require_file("workloads/whole_models.exs", __DIR__)

defmodule Bench.Eager do
  @moduledoc "Measures each model both ways, after checking that the results agree."

  alias Bench.Workloads.WholeModels
  alias Rexla.Client

  @runs 3
  @target 3

  @spec run([String.t()]) :: :ok
  def run(filters) do
    client = Client.fetch!()
    Nx.global_default_backend(Rexla.Backend)

    IO.puts(
      "#{client.description}: the median of #{@runs} warm calls; peaks include the weights\n"
    )

    line(["model", "", "first", "warm", "peak"])

    for {name, build} <- WholeModels.all(), filters == [] or String.contains?(name, filters) do
      fn -> compare(name, build.(), client) end |> Task.async() |> Task.await(:infinity)
    end

    :ok
  end

  defp compare(name, {fun, args}, client) do
    [compiled, eager] =
      for compiler <- [Rexla, Nx.Defn.Evaluator] do
        Nx.Defn.default_options(compiler: compiler)
        measure(fn -> Nx.Defn.jit_apply(fun, args) end, client)
      end

    error = Examples.relative_error(eager.result, compiled.result)
    if error > 1.0e-3, do: raise("#{name}: the results differ by #{error}")

    for {label, way, side} <- [{name, "compiled", compiled}, {"", "eager", eager}],
        do: line([label, way, ms(side.first), ms(side.warm), "#{round(side.peak / 1.0e6)} MB"])

    line(["", "ratio" | Enum.map([:first, :warm, :peak], &ratio(eager[&1] / compiled[&1]))])
  end

  defp measure(call, client) do
    {first, result} = :timer.tc(fn -> Nx.backend_transfer(call.()) end)
    Rexla.Sweeper.collect(:everyone)
    Client.reset_peak_memory(client)
    warm = call |> Bench.sample(@runs, client) |> Bench.median()
    %{first: first, warm: warm, peak: Client.get_memory_statistics(client).peak, result: result}
  end

  defp ms(microseconds), do: "#{round(microseconds / 1000)} ms"
  defp ratio(ratio), do: "#{Float.round(ratio, 1)}x#{if ratio > @target, do: " over"}"
  defp line(cells), do: :io.format("~-34s ~-9s ~11s ~11s ~11s~n", cells)
end

Bench.Eager.run(System.argv())
