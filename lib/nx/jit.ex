defmodule Rexla.Jit do
  @moduledoc false
  # Compiles a numerical function once for each signature, and runs it. The cache key holds all
  # that tracing can see: the function, the structure of its arguments, and the options.

  alias Nx.Defn.Composite
  alias Rexla.{Backend, Cache, Callback, Client, Executable, Options, Program, Run, Template}

  # A closure over a whole model takes milliseconds to hash, but is known again at once by its
  # address. So each process remembers the digests of the last few large ones that it ran.
  @large_closure_bytes 16_384
  @remembered_closures 4

  @spec compile(term(), [term()], function(), keyword()) :: ([[function()]] -> [term()])
  def compile(key, vars, fun, opts) do
    client = Client.fetch!(opts)

    compiled =
      Cache.fetch(:rexla_jit, cache_key(key, vars, client, opts), fn ->
        result = fun.(vars)
        program = Program.new(result, program_options(opts))
        executable = Executable.compile(program.graphs, client: client)
        {executable, program.inputs, program.callbacks, Template.new(result)}
      end)

    hooks = Keyword.get(opts, :hooks, %{})
    fn args_list -> Enum.map(args_list, &run(compiled, List.to_tuple(&1), hooks)) end
  end

  @spec cached?(function(), [term()], keyword()) :: boolean()
  def cached?(fun, args, opts) do
    probe(fun, args, opts, fn key, vars, _fun, opts ->
      Cache.member?(:rexla_jit, cache_key(key, vars, Client.fetch!(opts), opts))
    end)
  end

  @doc "Traces `fun`. Returns its graphs, and `opts` with the default options of `Nx.Defn`."
  @spec trace(function(), [term()], keyword()) :: {[Executable.graph()], keyword()}
  def trace(fun, args, opts) do
    probe(fun, args, opts, fn _key, vars, fun, opts ->
      {Program.new(fun.(vars), program_options(opts)).graphs, opts}
    end)
  end

  # Only Nx can turn arguments into what a compiler is given, so this module poses as one.
  defp probe(fun, args, opts, probe),
    do: Nx.Defn.jit_apply(fun, args, Keyword.merge(opts, compiler: __MODULE__, probe: probe))

  @spec __jit__(term(), [term()], function(), [term()], keyword()) :: [term()]
  def __jit__(key, vars, fun, _args_list, opts), do: [opts[:probe].(key, vars, fun, opts)]

  defp run({executable, inputs, callbacks, template}, args, hooks) do
    sources =
      Enum.map(inputs, fn
        position when is_integer(position) -> Backend.source(elem(args, position).())
        captured -> Backend.source(captured)
      end)

    on_call = fn id, buffers, _specs -> Callback.invoke(callbacks[id], buffers, hooks) end
    Template.fill(template, Run.run(executable, sources, on_call))
  end

  defp program_options(opts) do
    precision = Keyword.get(opts, :precision, :default)
    Options.choice!(precision, :precision, [:default, :high, :highest])
    hooks = for {name, callback} <- Keyword.get(opts, :hooks, %{}), callback, do: name

    [
      precision: if(precision == :default, do: :default, else: :highest),
      hooks: Enum.sort(hooks)
    ]
  end

  defp cache_key(key, vars, client, opts) do
    leaf = &{&1.type, &1.shape, &1.names, &1.vectorized_axes}

    {client.ref, digest(key), Enum.map(vars, &Composite.traverse(&1, leaf)),
     program_options(opts)}
  end

  defp digest(key) do
    remembered = Process.get(__MODULE__, [])

    Enum.find_value(remembered, fn {known, digest} -> known === key && digest end) ||
      hash(key, remembered)
  end

  defp hash(key, remembered) do
    encoded = :erlang.term_to_binary(key)
    digest = :erlang.md5(encoded)

    if byte_size(encoded) >= @large_closure_bytes,
      do: Process.put(__MODULE__, Enum.take([{key, digest} | remembered], @remembered_closures))

    digest
  end
end
