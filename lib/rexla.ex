defmodule Rexla do
  @moduledoc """
  An `Nx.Defn.Compiler` that fuses a numerical function into kernels for the CPU or an NVIDIA GPU.

      config :nx, default_backend: Rexla.Backend
      config :nx, default_defn_options: [compiler: Rexla]

  ## Options

  Its functions take `:client`, `:device_id`, `:precision`, `:hooks`, `:lazy_transfers`, `:cache`,
  `:memory_budget`, `:checks` and `:debug`, which
  [Options](options.md#the-compiler-and-the-backend) describes. A wrong
  value for one of these raises, and so does a misspelt name. Other libraries' options are ignored.

  ## Telemetry

  Each compilation emits `[:rexla, :compilation]`, with these measurements in microseconds:

    * `:eval_time` - tracing the function
    * `:compile_time` - turning its expression into code for the device
    * `:total_time` - their sum

  The metadata's `:key` is for debugging. It is the function, or the name of an eager op.
  """

  @behaviour Nx.Defn.Compiler

  alias Rexla.{Explanation, Jit, Lacking, Native, Options, Profile, Sharding}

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

  ## Examples

      iex> Nx.to_number(Rexla.jit_apply(&Nx.sum/1, [Nx.tensor([1, 2, 3])]))
      6

  """
  @spec jit_apply(function(), [term()], keyword()) :: term()
  def jit_apply(fun, args, opts \\ []), do: Nx.Defn.jit_apply(fun, args, with_compiler(opts))

  @doc """
  Compiles `fun` now, and returns a function that takes arguments like `templates` and no others.

  It may be sent to another node, which compiles it for a device of its own on the first call.

  ## Examples

      iex> negate = Rexla.compile(&Nx.negate/1, [Nx.template({2}, :s32)])
      iex> Nx.to_list(negate.(Nx.tensor([1, 2])))
      [-1, -2]

  """
  @spec compile(function(), [term()], keyword()) :: function()
  def compile(fun, templates, opts \\ []),
    do: Nx.Defn.compile(fun, templates, with_compiler(opts))

  @doc """
  Returns a function that runs `fun` over the devices of `mesh`. [Several devices](sharding.md) is the guide.

  `fun` is written for whole tensors. The function takes a list with each device's arguments, which are
  its shards of those, and returns a list with each device's shards of the result.
  `explain/3`, `profile/3`, `cached?/3` and `to_ptx/3` take such a function and such a list too.

  ## Options

  It takes the compiler's options, where `:device_id` is the mesh's first device, and these:

    * `:input_shardings` - a list with a `t:Rexla.Sharding.t/0` for each argument that holds tensors
    * `:output_shardings` - a `t:Rexla.Sharding.t/0` for the result. A tensor that it leaves out is cut as
      the arguments' axes that it stems from are, where that leaves equal shards

  ## Examples

      mesh = %Nx.Mesh{name: "pair", shape: {2}}
      centre = Rexla.shard_jit(&Nx.subtract(&1, Nx.mean(&1)), mesh, input_shardings: [%{0 => [0]}])
      [first, second] = centre.([[Nx.tensor([1, 2])], [Nx.tensor([3, 6])]])
      Nx.to_list(second)
      #=> [0.0, 3.0]

  """
  @spec shard_jit(function(), Nx.Mesh.t(), keyword()) :: ([[term()]] -> [term()])
  def shard_jit(fun, mesh, opts \\ []) when is_function(fun) do
    Sharding.Spec.mesh!(mesh)
    opts = with_compiler(opts)

    fn args_list ->
      Jit.Sharded.lists!(args_list, mesh)
      Jit.Sharded.alike!(args_list)
      Nx.Defn.shard_jit_apply(fun, mesh, args_list, opts)
    end
  end

  @doc """
  Whether `fun` is compiled already for `args`, which may be templates, and `opts`.

  ## Examples

      iex> {triple, args} = {&Nx.multiply(&1, 3), [Nx.template({2}, :s32)]}
      iex> Rexla.cached?(triple, args)
      false
      iex> Rexla.compile(triple, args)
      iex> Rexla.cached?(triple, args)
      true

  """
  @spec cached?(function(), [term()], keyword()) :: boolean()
  def cached?(fun, args, opts \\ []), do: Jit.cached?(fun, args, opts)

  @doc """
  Says what `fun` compiles to for `args`, which may be templates. Nothing is run.

  `fun` may be jitted or compiled already, and then has the options that it was given there.
  The result prints as a table, and Livebook draws it as a diagram. See `Rexla.Explanation`.

  ## Examples

      iex> Rexla.explain(&Nx.exp(Nx.add(&1, 1)), [Nx.template({8}, :f32)]).launches
      1

  """
  @spec explain(function(), [term()], keyword()) :: Explanation.t()
  def explain(fun, args, opts \\ []), do: Jit.explain(fun, args, opts)

  @doc """
  Runs `fun` on `args`, and gives each kernel's time, bandwidth and arithmetic rate.

  It is called once to warm up and then several times, hooks included, and the call of median length
  is reported. No argument is donated. See `Rexla.Profile` and [Profiling](profiling.md).

  `fun` may be jitted or compiled already. For any other code, use `profile_block/2`.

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
  def profile(fun, args, opts \\ []), do: Profile.Measurement.of_function(fun, args, opts)

  @doc """
  Calls `block` once, and returns its result and a profile of all that Rexla ran meanwhile.

  That is every compiled function and eager op that any process of this node starts, on any device,
  so it sees inside an `Nx.Serving` or an `Axon.Loop`. The profile's `:time` includes compilation, so
  run the code once beforehand. See `Rexla.Profile` and [Profiling](profiling.md#a-block).

  ## Options

    * `:trace` - a path, where the launches are written as a trace that Perfetto opens

  ## Examples

      iex> task = fn -> Rexla.jit_apply(&Nx.cbrt/1, [8.0]) end
      iex> {root, profile} = Rexla.profile_block(fn -> Task.await(Task.async(task)) end)
      iex> {Nx.to_number(root), Enum.any?(profile.kernels, &(&1.ops == ["cbrt"]))}
      {2.0, true}

  """
  @spec profile_block((-> result), keyword()) :: {result, Profile.t()} when result: term()
  def profile_block(block, opts \\ []), do: Profile.Measurement.of_block(block, opts)

  @doc """
  Returns the PTX module of each kernel of `fun` for `args`. No GPU is needed.

  ## Options

    * `:capability` - the card's compute capability. Defaults to `{8, 0}`
    * `:cuda` - the CUDA version of its driver. Defaults to `{12, 4}`

  ## Examples

      iex> [ptx] = Rexla.to_ptx(&Nx.exp/1, [Nx.template({100}, :f32)], capability: {7, 5})
      iex> ptx =~ ".entry rexla_map"
      true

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
  for each problem. `Rexla.Doctor.table/0` shows the same report as a table.
  """
  @spec doctor() :: Rexla.Doctor.report()
  defdelegate doctor(), to: Rexla.Doctor, as: :report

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
  def __shard_jit__(key, mesh, vars, fun, args_list, opts),
    do: Jit.run_on_mesh(key, mesh, vars, fun, args_list, opts)

  @impl true
  def __to_backend__(opts) do
    client = Jit.Settings.client!(opts)
    {Rexla.Backend, client: client.name, device_id: client.device_id}
  end

  @impl true
  def __partitions_options__(opts) do
    client = Jit.Settings.client!(opts)

    for device_id <- 0..(client.device_count - 1)//1,
        do: Keyword.merge(opts, client: client.name, device_id: device_id)
  end

  # Nx calls one of these first when it is given this module as a backend.
  for {name, arity} <- [init: 1, constant: 3, from_binary: 3, eye: 2, iota: 3, from_pointer: 5] do
    @doc false
    @spec unquote(name)(unquote_splicing(List.duplicate(quote(do: term()), arity))) :: no_return()
    def unquote(name)(unquote_splicing(List.duplicate(Macro.var(:_, nil), arity))) do
      raise ArgumentError,
            "Rexla is a compiler, and was given as a backend. Did you mean Rexla.Backend? " <>
              "Write backend: Rexla.Backend, and compiler: Rexla"
    end
  end

  defp with_compiler(opts), do: Keyword.put(opts, :compiler, __MODULE__)

  defp version!(opts, name, default) do
    case Keyword.get(opts, name, default) do
      {major, minor} when major in 0..999 and minor in 0..99 -> {major, minor}
      other -> Options.refuse!(other, name, "a version such as #{inspect(default)}")
    end
  end
end
