defmodule Rexla.Eager do
  @moduledoc false
  # Runs one Nx op as a graph of its own. Every tensor is a parameter, so a cache key holds types,
  # shapes and attributes but no values, and a cached op that is small takes one NIF call. The
  # exception is a number that its tensor's type could not hold, which is a constant as in a `defn`.
  #
  # Its key in `Rexla.Recent` also has the operands' clients, so a hit there needs no placement.

  alias Nx.Tensor, as: T
  alias Rexla.{Backend, Cache, Client, Compat, Compilation, Executable, Freed, Graph, Lowering}
  alias Rexla.Jit.Settings
  alias Rexla.{Placement, Recent, Run, Value}

  @compile {:inline, options: 1}

  @doc "`client` is where to run. By default the operands decide."
  @spec run(atom(), Value.tensor(), [term()], Client.t() | nil) :: Value.tensor()
  def run(op, out, args, client \\ nil) do
    %{type: type, shape: shape, vectorized_axes: axes} = out
    {key, reversed} = describe(args, [{shape, type, axes, client} | options(op)], [])
    executable = Recent.get(op, key) || prepare(op, out, args, client, key)
    [buffer] = Run.run(executable, :lists.reverse(reversed), nil)
    Backend.wrap(Compat.kept(out), buffer)
  rescue
    error in ArgumentError ->
      Freed.reraise!(error, __STACKTRACE__, fn -> Freed.operands(op, args) end)
  end

  @doc "The number that fills a tensor whose type cannot hold it, or `nil`."
  @spec literal(Value.tensor()) :: number() | nil
  def literal(%T{data: data}), do: if(is_struct(data, Backend), do: data.literal)

  # Adds each argument to `key`, and each tensor to `sources`.
  defp describe(
         [%T{type: type, shape: shape, vectorized_axes: axes, data: data} = tensor | args],
         key,
         sources
       ) do
    case data do
      %{buffer: %{ref: ref, client: client, deferred: nil}, literal: nil}
      when node(ref) == node() ->
        describe(args, [{shape, type, axes, client} | key], [ref | sources])

      %{buffer: %{ref: ref, client: client}, literal: number} when node(ref) == node() ->
        key = [{shape, type, axes, client, number} | key]
        describe(args, key, [Placement.source(tensor) | sources])

      _ ->
        key = [{shape, type, axes, nil, literal(tensor)} | key]
        describe(args, key, [Placement.source(tensor) | sources])
    end
  end

  defp describe([list | args], key, sources) when is_list(list) do
    {inner, sources} = describe(list, [], sources)
    describe(args, [inner | key], sources)
  end

  defp describe([other | args], key, sources), do: describe(args, [other | key], sources)
  defp describe([], key, sources), do: {key, sources}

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
    if settled? and Recent.light?(executable), do: Recent.put(op, key, executable)
    executable
  end

  defp graph(tensors, result) do
    {_, graph} = Enum.map_reduce(tensors, %Graph{}, &Graph.parameter(Value.spec(&1), &2))
    Graph.finish(graph, [result])
  end

  @doc "As in EXLA, the default options of `Nx.Defn` set the precision of eager products too."
  @spec options(atom()) :: keyword()
  def options(op) when op in [:dot, :conv],
    do: [precision: Settings.precision(Nx.Defn.default_options())]

  def options(_op), do: []

  defp parameterize(%T{} = tensor, {tensors, count}) do
    {type, shape} = spec = Value.spec(tensor)

    value =
      if number = literal(tensor),
        do: Value.constant(number, spec),
        else: %Value{id: count, type: type, shape: shape}

    {value, {[tensor | tensors], count + 1}}
  end

  defp parameterize(list, acc) when is_list(list), do: Enum.map_reduce(list, acc, &parameterize/2)
  defp parameterize(other, acc), do: {other, acc}
end
