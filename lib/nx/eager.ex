defmodule Rexla.Eager do
  @moduledoc false
  # Runs one Nx op as a graph of its own. Every tensor is a parameter, so a cache key holds types,
  # shapes and attributes but no values, and a cached op that is small takes one NIF call.
  #
  # Hashing a key and copying from a table would take longer than such a call. So each process also
  # keeps the last few executables of each op, under all that decides where and how the op runs.

  alias Nx.Tensor, as: T
  alias Rexla.{Backend, Buffer, Cache, Client, Compat, Compilation, Executable, Graph, Lowering}
  alias Rexla.Jit.Settings
  alias Rexla.{Placement, Run, Value}

  @recent 8

  # One with large constants must go when the table evicts it.
  @most_recent_bytes 16 * 1024

  @doc "`client` is where to run. By default the operands decide."
  @spec run(atom(), Value.tensor(), [term()], Client.t() | nil) :: Value.tensor()
  def run(op, out, args, client \\ nil) do
    %T{type: type, shape: shape, vectorized_axes: axes} = out
    key = {describe(args), shape, type, axes, client, options(op)}

    executable =
      case :erlang.get(__MODULE__) do
        %{^op => recent} -> find(recent, key)
        _ -> nil
      end || prepare(op, out, args, client, key)

    [buffer] = Run.run(executable, sources(args), nil)
    Backend.wrap(Compat.kept(out), buffer)
  end

  defp describe([%T{type: type, shape: shape, vectorized_axes: axes, data: data} | args]) do
    client = with %{buffer: %Buffer{client: client}} <- data, do: client, else: (_ -> nil)
    [{shape, type, axes, client} | describe(args)]
  end

  defp describe([list | args]) when is_list(list), do: [describe(list) | describe(args)]
  defp describe([other | args]), do: [other | describe(args)]
  defp describe([]), do: []

  defp sources([%T{} = tensor | args]), do: [Placement.source(tensor) | sources(args)]
  defp sources([list | args]) when is_list(list), do: sources(list) ++ sources(args)
  defp sources([_ | args]), do: sources(args)
  defp sources([]), do: []

  defp find([{key, executable} | _], key), do: executable
  defp find([_ | recent], key), do: find(recent, key)
  defp find([], _key), do: nil

  defp prepare(op, out, args, given, key) do
    {args, {reversed, _count}} = parameterize(args, {[], 0})
    tensors = Enum.reverse(reversed)
    client = given || Placement.client_of(tensors)

    # `Nx.Serving` joins the parts of a request that several partitions have answered.
    if op not in [:concatenate, :stack], do: Enum.each(tensors, &Placement.admit!(&1, client))

    {spec, opts} = {Value.spec(out), options(op)}

    executable =
      Cache.fetch(:rexla_eager, {client.name, client.device_id, op, spec, args, opts}, fn ->
        trace = fn -> graph(tensors, Lowering.lower(op, args, spec, opts)) end
        op |> Compilation.measure(trace, &Executable.compile([&1], client: client)) |> elem(0)
      end)

    # Results then share their operands' client, and comparing the two reads neither.
    executable = %{executable | client: client}

    # The default client is not in the key.
    settled? = given != nil or Enum.any?(tensors, &Placement.on?(&1, client))
    if settled? and executable.bytes <= @most_recent_bytes, do: remember(op, {key, executable})
    executable
  end

  defp remember(op, entry) do
    all = Process.get(__MODULE__, %{})
    Process.put(__MODULE__, Map.update(all, op, [entry], &Enum.take([entry | &1], @recent)))
  end

  defp graph(tensors, result) do
    {_, graph} = Enum.map_reduce(tensors, %Graph{}, &Graph.parameter(Value.spec(&1), &2))
    Graph.finish(graph, [result])
  end

  # As in EXLA, the default options of `Nx.Defn` set the precision of eager products too.
  defp options(op) when op in [:dot, :conv],
    do: [precision: Settings.precision(Nx.Defn.default_options())]

  defp options(_op), do: []

  defp parameterize(%T{} = tensor, {tensors, count}) do
    {type, shape} = Value.spec(tensor)
    {%Value{id: count, type: type, shape: shape}, {[tensor | tensors], count + 1}}
  end

  defp parameterize(list, acc) when is_list(list), do: Enum.map_reduce(list, acc, &parameterize/2)
  defp parameterize(other, acc), do: {other, acc}
end
