defmodule Rexla.Checks.Eager do
  @moduledoc false
  # Checks an eager op after it has run, with a second graph over its operands and its result.

  alias Nx.Tensor, as: T
  alias Rexla.{Cache, Executable, Graph, Placement, Run, Value}
  alias Rexla.Checks.{Probe, Report}

  @spec verify!(Rexla.Checks.t(), atom(), [term()], Value.tensor()) :: :ok
  def verify!(checks, op, args, result) do
    if Probe.concerns?(checks, op) do
      {[value | args], tensors} = parameterize([result | args], [])
      probes = Probe.all(checks, %{op: op, args: args, results: [value], kept: nil})
      Enum.each(probes, &run!(&1, Enum.reverse(tensors), Placement.client_of([result])))
    end

    :ok
  end

  defp run!(%{report: report} = probe, tensors, client) do
    [position] = evaluate([Probe.position(probe)], tensors, client)
    position = Report.position(position)

    if position < Tuple.product(report.shape),
      do: Report.raise!(report, position, evaluate(probe.shown, tensors, client))
  end

  defp evaluate(values, tensors, client) do
    {_, graph} = Enum.map_reduce(tensors, %Graph{}, &Graph.parameter(Value.spec(&1), &2))
    graph = Graph.finish(graph, values)
    compile = fn -> Executable.compile([graph], client: client) end
    executable = Cache.fetch(:rexla_eager, {client.name, client.device_id, graph}, compile)
    Run.run(executable, Enum.map(tensors, &Placement.source/1), nil)
  end

  defp parameterize(%T{} = tensor, tensors) do
    {type, shape} = spec = Value.spec(tensor)

    case Rexla.Eager.literal(tensor) do
      nil -> {%Value{id: length(tensors), type: type, shape: shape}, [tensor | tensors]}
      number -> {Value.constant(number, spec), tensors}
    end
  end

  defp parameterize(list, tensors) when is_list(list),
    do: Enum.map_reduce(list, tensors, &parameterize/2)

  defp parameterize(other, tensors), do: {other, tensors}
end
