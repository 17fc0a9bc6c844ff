defmodule Rexla do
  @moduledoc """
  An `Nx.Defn.Compiler` that fuses a numerical function into kernels for the CPU or an NVIDIA GPU.

      config :nx, default_backend: Rexla.Backend
      config :nx, default_defn_options: [compiler: Rexla]

  ## Options

    * `:client` and `:device_id` - where to run. See `Rexla.Client`
    * `:precision` - `:default` and `:high` let a GPU compute large `f32` products in TF32, and
      `:highest` does not
    * `:hooks` - callbacks for named hooks, which run in the calling process
    * `:lazy_transfers` - with `:always`, each argument is copied to the device just before its
      first use and freed after its last, so that weights on the host need not fit there together.
      `:never` and `:opt_in`, the default, copy them all at the start
    * `:cache` - `false` compiles anew and keeps nothing. A path says where to keep the GPU's code
      between runs of the VM. Defaults to `true`
    * `:debug` - `true` logs each compilation, cache hit and run, at the level `:debug`

  A wrong value for one of these raises. Other options are ignored.

  ## Telemetry

  Each compilation emits `[:rexla, :compilation]`, with these measurements in microseconds:

    * `:eval_time` - tracing the function
    * `:compile_time` - turning its expression into code for the device
    * `:total_time` - their sum

  The metadata's `:key` is for debugging. It is the function, or the name of an eager op.
  """

  @behaviour Nx.Defn.Compiler

  alias Rexla.{Explanation, Jit, Lacking, Native, Options, Profile, Remote}

  @doc """
  Returns a function that compiles `fun` for the arguments it is given, and runs it.

  ## Examples

      iex> Rexla.jit(&Nx.add(&1, &1)).(Nx.tensor([1, 2, 3]))
      #Nx.Tensor<
        s32[3]
        [2, 4, 6]
      >

  """
  @spec jit(function(), keyword()) :: function()
  def jit(fun, opts \\ []), do: Nx.Defn.jit(fun, with_compiler(opts))

  @doc """
  Compiles `fun` for `args` and runs it.
  """
  @spec jit_apply(function(), [term()], keyword()) :: term()
  def jit_apply(fun, args, opts \\ []), do: Nx.Defn.jit_apply(fun, args, with_compiler(opts))

  @doc """
  Compiles `fun` now, and returns a function that takes arguments like `templates` and no others.

  It may be sent to another node, which compiles it for a device of its own on the first call.
  """
  @spec compile(function(), [term()], keyword()) :: function()
  def compile(fun, templates, opts \\ []),
    do: Nx.Defn.compile(fun, templates, with_compiler(opts))

  @doc """
  Whether `fun` is compiled already for `args`, which may be templates, and `opts`.
  """
  @spec cached?(function(), [term()], keyword()) :: boolean()
  def cached?(fun, args, opts \\ []), do: Jit.cached?(fun, args, opts)

  @doc """
  Says what `fun` compiles to for `args`, which may be templates. Nothing is run.

  ## Examples

      iex> Rexla.explain(&Nx.exp(Nx.add(&1, 1)), [Nx.template({8}, :f32)]).launches
      1

  """
  @spec explain(function(), [term()], keyword()) :: Explanation.t()
  def explain(fun, args, opts \\ []) do
    {graphs, client} = Jit.trace(fun, args, opts)
    {kernels, peak_bytes, copied, _flow} = Native.ok!(Native.explain(client.ref, graphs))
    launches = kernels |> Enum.map(& &1.launches) |> Enum.sum()

    %Explanation{
      kernels: kernels,
      launches: launches,
      peak_bytes: peak_bytes,
      bytes_copied_in_loops: copied
    }
  end

  @doc """
  Runs `fun` on `args`, and gives each kernel's time, bandwidth and arithmetic rate.

  It is called once to warm up and then several times, hooks included, and the call of median length
  is reported. No argument is donated. See `Rexla.Profile` and `docs/profiling.md`.

  ## Options

  It takes the compiler's options, and these:

    * `:runs` - the number of timed calls. Defaults to 5
    * `:trace` - a path, where the launches are written as a trace that Perfetto opens

  ## Examples

      iex> [kernel] = Rexla.profile(&Nx.exp/1, [Nx.iota({1000}, type: :f32)]).kernels
      iex> {kernel.ops, kernel.runs, kernel.bytes_read}
      {["exp"], 1, 4000}

  """
  @spec profile(function(), [term()], keyword()) :: Profile.t()
  def profile(fun, args, opts \\ []), do: Profile.Measurement.take(fun, args, opts)

  @doc """
  Returns the PTX module of each kernel of `fun` for `args`. No GPU is needed.

  ## Options

    * `:capability` - the card's compute capability. Defaults to `{8, 0}`
    * `:cuda` - the CUDA version of its driver. Defaults to `{12, 4}`
  """
  @spec to_ptx(function(), [term()], keyword()) :: [String.t()]
  def to_ptx(fun, args, opts \\ []) do
    capability = version!(opts, :capability, {8, 0})
    cuda = version!(opts, :cuda, {12, 4})
    {graphs, _client} = Jit.trace(fun, args, Keyword.merge(opts, client: :host, device_id: 0))
    Native.ok!(Native.to_ptx(graphs, capability, cuda))
  end

  @doc """
  Examines this machine, runs test kernels on each client, and returns a report with the remedy
  for each problem. See `Rexla.Doctor`.
  """
  @spec doctor() :: Rexla.Doctor.report()
  defdelegate doctor(), to: Rexla.Doctor, as: :report

  @doc false
  @spec shard_jit(function(), term()) :: no_return()
  @spec shard_jit(function(), term(), keyword()) :: no_return()
  def shard_jit(_fun, _mesh, _opts \\ []), do: Lacking.sharding!(:shard_jit)

  @doc false
  @spec to_mlir_module(function(), [term()]) :: no_return()
  @spec to_mlir_module(function(), [term()], keyword()) :: no_return()
  def to_mlir_module(_fun, _args, _opts \\ []), do: Lacking.mlir!("to_mlir_module/3")

  @impl true
  def __jit__(key, vars, fun, args_list, opts),
    do: Jit.compile(:run, key, vars, fun, opts).(args_list)

  @impl true
  def __compile__(key, vars, fun, opts), do: Jit.compile(:ahead, key, vars, fun, opts)

  @impl true
  @spec __shard_jit__(term(), term(), term(), term(), term(), term()) :: no_return()
  def __shard_jit__(_key, _mesh, _vars, _fun, _args_list, _opts),
    do: Lacking.sharding!(:shard_jit)

  @impl true
  def __to_backend__(opts) do
    client = Remote.client!(opts)
    {Rexla.Backend, client: client.name, device_id: client.device_id}
  end

  @impl true
  def __partitions_options__(opts) do
    client = Remote.client!(opts)

    for device_id <- 0..(client.device_count - 1)//1,
        do: Keyword.merge(opts, client: client.name, device_id: device_id)
  end

  defp with_compiler(opts), do: Keyword.put(opts, :compiler, __MODULE__)

  defp version!(opts, name, default) do
    case Keyword.get(opts, name, default) do
      {major, minor} when major in 0..999 and minor in 0..99 -> {major, minor}
      other -> Options.refuse!(other, name, "a version such as #{inspect(default)}")
    end
  end
end
