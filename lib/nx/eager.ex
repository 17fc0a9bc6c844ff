defmodule Rexla.Eager do
  @moduledoc false
  # Runs one Nx op as a graph of its own. Every tensor is a parameter, so the cache key holds
  # types, shapes and attributes but no values, and a cached op that is small takes one NIF call.

  alias Rexla.{Backend, Buffer, Cache, Client, Executable, Graph, Lowering, Run, Value}

  @doc "`client` is where to run. By default that is the first operand's GPU, else the host."
  @spec run(atom(), Value.tensor(), [term()], Client.t() | nil) :: Value.tensor()
  def run(op, out, args, client \\ nil) do
    {args, {reversed, _count}} = parameterize(args, {[], 0})
    tensors = Enum.reverse(reversed)
    client = client || client_of(tensors)
    spec = Value.spec(out)

    executable =
      Cache.fetch(:rexla_eager, {client.ref, op, spec, args}, fn ->
        {_, graph} = Enum.map_reduce(tensors, %Graph{}, &Graph.parameter(Value.spec(&1), &2))
        result = Lowering.lower(op, args, spec, [])
        Executable.compile([Graph.finish(graph, [result])], client: client)
      end)

    [buffer] = Run.run(executable, Enum.map(tensors, &Backend.source/1), nil)
    Backend.wrap(out, buffer)
  end

  @doc "The client on which an op with these operands runs."
  @spec client_of([Value.tensor()]) :: Client.t()
  def client_of(tensors) do
    clients = for %{data: %Backend{buffer: %Buffer{client: client}}} <- tensors, do: client
    Enum.find(clients, &(&1.platform != :host)) || List.first(clients) || Client.fetch!()
  end

  defp parameterize(%Nx.Tensor{} = tensor, {tensors, count}) do
    {type, shape} = Value.spec(tensor)
    {%Value{id: count, type: type, shape: shape}, {[tensor | tensors], count + 1}}
  end

  defp parameterize(list, acc) when is_list(list), do: Enum.map_reduce(list, acc, &parameterize/2)
  defp parameterize(other, acc), do: {other, acc}
end
