defmodule Rexla.Jit do
  @moduledoc false
  # Compiles a numerical function once for each signature. The cache key holds all that tracing can
  # see: the function, the structure of its arguments, the options, and the version of the code
  # that it may call.

  require Logger
  alias Nx.Defn.Composite
  alias Rexla.{Cache, Client, CodeVersion, Compat, Compilation, Executable, Explanation, Format}
  alias Rexla.Checks.Scope
  alias Rexla.CustomCall.Source
  alias Rexla.Jit.{ArgumentNames, Closure, Compiled, Recompilation, Settings, Sharded, Wrapped}
  alias Rexla.{Program, Recent, Template, Tree, Value}
  alias Rexla.Sharding.Spec

  # In the process dictionary, what the next call of a compiled function does instead of running.
  @instead __MODULE__.Instead

  @doc """
  Returns the function that `Nx.Defn.Compiler` asks for, which may be sent to another node.
  `occasion` says whether the caller asked to compile `:ahead` of time, or only to `:run`.
  """
  @spec compile(:ahead | :run, term(), [term()], function(), keyword()) ::
          ([[function()]] -> [term()])
  def compile(occasion, key, vars, fun, opts) do
    %{hooks: hooks, debug: debug?} = settings = Settings.new(opts)
    compiled = fetch(occasion, key, vars, fun, settings)
    where = Keyword.take(opts, [:client, :device_id])

    fn args_list ->
      compiled = Compiled.here(compiled, where)
      each = Process.delete(@instead) || (&Compiled.run/3)
      run = fn -> Enum.map(args_list, &each.(compiled, &1, hooks)) end
      if debug?, do: logged(run), else: run.()
    end
  end

  @doc "Takes what Nx gives `c:Nx.Defn.Compiler.__shard_jit__/6`, and returns each device's result."
  @spec run_on_mesh(term(), term(), [term()], function(), [[function()]], keyword()) :: [term()]
  def run_on_mesh(key, mesh, vars, fun, args_list, opts) do
    {vars, settings} = Sharded.whole(mesh, vars, args_list, opts)
    sharded = fetch(:run, key, vars, fun, settings)
    run = fn -> Sharded.run(sharded, args_list, settings.hooks) end
    if settings.debug, do: logged(run), else: run.()
  end

  @doc """
  Runs an eager op that has to be traced. `fun` takes the list of `tensors`, of which none is
  donated. It is kept with the other eager ops, and may compile for any number of shapes.

  A `:user`'s code is traced on every call, since an eager caller expects it to see the present state
  of whatever it reads.
  """
  @spec op(([Value.tensor()] -> term()), [Value.tensor()], Client.t(), :nx | :user) :: term()
  def op(fun, tensors, client, author) do
    args = [tensors |> Enum.map(&Compat.kept/1) |> List.to_tuple()]

    probe(&fun.(Tuple.to_list(&1)), args, [on_conflict: :force], fn key, vars, fun, args, opts ->
      settings = Settings.new([client: client] ++ Keyword.take(opts, [:precision]))
      expression = if author == :user, do: fun.(vars)
      traced = expression && Program.new(expression, client: client, arguments: vars).graphs

      # The caller names the operands of its op.
      build = fn -> %{build(key, vars, &(expression || fun.(&1)), settings) | names: nil} end
      cache_key = cache_key(key, {signature(vars), traced}, settings)
      compiled = Source.fresh(fn -> Cache.fetch(:rexla_eager, cache_key, build) end)
      Compiled.run(compiled, args, %{})
    end)
  end

  @spec cached?(function(), [term()], keyword()) :: boolean()
  def cached?(fun, args, opts) do
    with_settings(fun, args, opts, fn key, vars, _fun, _args, settings ->
      Closure.hashable?(key) and
        Cache.member?(:rexla_jit, cache_key(key, signature(vars), settings))
    end)
  end

  @doc "Traces `fun`. Returns its graphs, with no custom calls, and the client that `opts` name."
  @spec trace(function(), [term()], keyword()) :: {[Executable.graph()] | reference(), Client.t()}
  def trace(fun, args, opts) do
    {program, settings, _shardings} = program(fun, args, opts, custom_calls: :skip)
    {program.graphs, settings.client}
  end

  @spec explain(function(), [term()], keyword()) :: Explanation.t()
  def explain(fun, args, opts) do
    if Wrapped.compiled?(fun) do
      with_compiled(fun, args, opts, fn compiled, _, _ -> Explanation.of(compiled.executable) end)
    else
      {program, settings, shardings} = program(fun, args, opts)
      explanation = %{Explanation.new(program, settings.client) | output_shardings: shardings}
      layout = settings.program[:layout]

      if layout,
        do: Explanation.Transfers.add(explanation, program.graphs, layout.mesh),
        else: explanation
    end
  end

  @doc """
  Compiles `fun` for `args`, or finds it compiled, and calls `use` with it, with its arguments as
  its module's `run/3` takes them, and with its hooks. `fun` may be jitted or compiled already.
  """
  @spec with_compiled(function(), [term()], keyword(), use) :: result
        when use: (Compiled.t() | Sharded.t(), list(), map() -> result), result: term()
  def with_compiled(fun, args, opts, use) do
    if Wrapped.compiled?(fun) do
      intercept(fun, args, opts, use)
    else
      with_settings(fun, args, opts, fn key, vars, fun, args, settings ->
        use.(fetch(:ahead, key, vars, fun, settings), args, settings.hooks)
      end)
    end
  end

  # Nx checks the arguments against the templates on the way.
  defp intercept(fun, args, [], use) do
    Process.put(@instead, use)
    apply(fun, args)
  after
    Process.delete(@instead)
  end

  defp intercept(_fun, _args, opts, _use) do
    raise ArgumentError,
          "a compiled function keeps the options that it was compiled with, got: #{inspect(opts)}"
  end

  # On a mesh it gives the result's shardings too.
  defp program(fun, args, opts, more \\ []) do
    with_settings(fun, args, opts, fn _key, vars, fun, _args, settings ->
      result = fun.(vars)

      program =
        Program.new(
          result,
          [client: settings.client, arguments: vars] ++ more ++ settings.program
        )

      if layout = settings.program[:layout] do
        template = Template.new(result)
        {program, cuts} = Sharded.partition(program, template, layout)
        {program, settings, Tree.zip_with(template, cuts, &Spec.to_map(&2, &1))}
      else
        {program, settings, nil}
      end
    end)
  end

  # As `probe/4`, for a function that may be jitted already or be on a mesh.
  defp with_settings(fun, args, opts, use) do
    {fun, opts} = Wrapped.unjit(fun, opts)

    if mesh = opts[:mesh] do
      Sharded.lists!(args, mesh)

      Nx.Defn.shard_jit_apply(
        fun,
        mesh,
        args,
        Keyword.merge(opts, compiler: __MODULE__, probe: use)
      )
    else
      probe(fun, args, opts, &use.(&1, &2, &3, &4, Settings.new(&5)))
    end
  end

  # Only Nx can turn arguments into what a compiler is given, so this module poses as one.
  defp probe(fun, args, opts, probe),
    do: Nx.Defn.jit_apply(fun, args, Keyword.merge(opts, compiler: __MODULE__, probe: probe))

  @spec __jit__(term(), [term()], function(), [term()], keyword()) :: [term()]
  def __jit__(key, vars, fun, [args], opts), do: [opts[:probe].(key, vars, fun, args, opts)]

  @spec __shard_jit__(term(), term(), [term()], function(), [term()], keyword()) :: term()
  def __shard_jit__(key, mesh, vars, fun, args_list, opts) do
    {vars, settings} = Sharded.whole(mesh, vars, args_list, opts)
    opts[:probe].(key, vars, fun, args_list, settings)
  end

  defp fetch(_occasion, key, vars, fun, %{cache: false} = settings),
    do: build(key, vars, fun, settings)

  defp fetch(occasion, key, vars, fun, settings),
    do: Source.fresh(fn -> fetch_cached(occasion, key, vars, fun, settings) end)

  defp fetch_cached(occasion, key, vars, fun, settings) do
    signature = signature(vars)
    loads = CodeVersion.loads()
    recent_key = {loads, key, signature, settings.client, settings.program, settings.cache}
    recent = if not settings.debug, do: Recent.get(__MODULE__, recent_key)

    cond do
      recent ->
        recent

      Closure.hashable?(key) ->
        {compiled, light?} = fetch_shared(occasion, key, signature, vars, fun, settings)
        if light?, do: Recent.put(__MODULE__, recent_key, compiled)
        compiled

      # It is lowered for each call, and its graph finds the executable.
      true ->
        build(key, vars, fun, settings)
    end
  end

  defp fetch_shared(occasion, key, signature, vars, fun, settings) do
    cache_key = cache_key(key, signature, settings)

    if settings.debug and Cache.member?(:rexla_jit, cache_key),
      do: Logger.debug("Rexla compilation of #{inspect(key)}: cache hit")

    Cache.fetch(:rexla_jit, cache_key, fn ->
      compiled = build(key, vars, fun, settings)
      Recompilation.note(key, vars, settings, if(occasion == :ahead, do: signature))
      # The first test spares a walk over a whole model's closure.
      {compiled,
       Recent.light?(Map.take(compiled, [:executable, :executables])) and
         Recent.light?({key, compiled})}
    end)
  end

  defp build(key, vars, fun, settings) do
    new = if settings.program[:layout], do: &Sharded.new/3, else: &Compiled.new/3
    measure = fn -> Compilation.measure(key, fn -> fun.(vars) end, &new.(&1, vars, settings)) end

    {compiled, times} =
      if settings.program[:checks] == [], do: measure.(), else: Scope.in_order(measure)

    # Tracing loads modules on demand. They must be seen now for their replacement to be noticed.
    CodeVersion.current()

    if settings.debug do
      Logger.debug(
        "Rexla compilation of #{inspect(key)}: cache miss, traced in " <>
          "#{Format.duration(times.eval_time)} and compiled in #{Format.duration(times.compile_time)}"
      )
    end

    %{compiled | names: ArgumentNames.new(key, vars)}
  end

  defp cache_key(key, signature, %{client: client} = settings) do
    device = {client.name, client.device_id}
    key = {device, Closure.digest(key), signature, settings.program, settings.cache}
    Cache.traced(CodeVersion.current(), key)
  end

  defp signature(vars) do
    leaf = &{&1.type, &1.shape, &1.names, &1.vectorized_axes}
    Enum.map(vars, &Composite.traverse(&1, leaf))
  end

  defp logged(run) do
    {time, results} = :timer.tc(run)
    Logger.debug("Rexla execution in #{Format.duration(time)}")
    results
  end
end
