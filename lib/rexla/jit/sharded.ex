defmodule Rexla.Jit.Sharded do
  @moduledoc false
  # A function that is compiled for a mesh: one executable for each device, all of the same partition.
  #
  # Nx describes one device's shards. The function is traced on the whole tensors that those make up.

  alias Rexla.{Backend, Buffer, Callback, Compat, Executable, Format, Freed, Native}
  alias Rexla.Jit.{ArgumentNames, Settings}
  alias Rexla.{Options, Placement, Program, Run, Template, Tree, Value}
  alias Rexla.Sharding.Spec

  @enforce_keys [:partition, :executables, :inputs, :arity, :callbacks, :sources, :template]
  defstruct [:names | @enforce_keys]

  @typedoc "A device's input is an argument's position and type, or a buffer that it holds."
  @type t :: %__MODULE__{
          partition: reference(),
          executables: [Executable.t()],
          inputs: [[{non_neg_integer(), Value.spec()} | Buffer.t()]],
          arity: non_neg_integer(),
          callbacks: %{non_neg_integer() => Callback.t()},
          sources: [Rexla.CustomCall.Source.t()],
          template: term(),
          names: ArgumentNames.t() | nil
        }

  @typedoc "The mesh's extents, the cuts of each argument's tensors, and the user's `:output_shardings`."
  @type layout :: %{mesh: tuple(), inputs: [Spec.cuts()], outputs: Rexla.Sharding.t()}

  @doc "Raises unless there is a list of arguments for each device. Nx assumes that."
  @spec lists!(term(), term()) :: :ok
  def lists!(args_list, mesh) do
    count = Tuple.product(Spec.mesh!(mesh))

    if not (is_list(args_list) and length(args_list) == count and Enum.all?(args_list, &is_list/1)) do
      given =
        if is_list(args_list) and Enum.all?(args_list, &is_list/1),
          do: length(args_list),
          else: inspect(args_list, limit: 4)

      raise ArgumentError,
            "expected a list of #{count} lists of arguments, one for each device of the mesh " <>
              "#{inspect(mesh.shape)}, got: #{given}"
    end

    :ok
  end

  @doc "Raises unless all devices' arguments have one structure. Nx passes on only the first's."
  @spec alike!([[term()]]) :: :ok
  def alike!([first | others]) do
    wanted = Enum.map(first, &structure/1)

    for {args, device} <- Enum.with_index(others, 1), Enum.map(args, &structure/1) != wanted do
      raise ArgumentError,
            "the arguments for device #{device} differ from those for device 0 in their number, " <>
              "their structure or their options"
    end

    :ok
  end

  # Nx passes these to the function as they are.
  defp structure(arg) when is_list(arg) or is_function(arg) or is_function(elem(arg, 0)), do: arg

  defp structure(arg),
    do: arg |> Nx.LazyContainer.traverse(nil, fn _, _, nil -> {nil, nil} end) |> elem(0)

  @doc "Takes what Nx gives `__shard_jit__/6`. Returns the whole arguments, and their settings."
  @spec whole(term(), [term()], [[function()]], keyword()) :: {[term()], Settings.t()}
  def whole(mesh, vars, args_list, opts) do
    Enum.each(
      opts,
      &Options.no_near_miss!(&1, [:input_shardings, :output_shardings], "shard_jit")
    )

    {specs, opts} = Keyword.pop(opts, :input_shardings)
    {outputs, opts} = Keyword.pop(opts, :output_shardings)
    lists!(args_list, mesh)

    inputs =
      specs!(specs, vars) |> Enum.zip(vars) |> Enum.with_index(&resolve(&1, &2, mesh.shape))

    grow = fn shard, cuts -> Spec.resize(shard, cuts, mesh.shape, &*/2) end
    vars = Enum.zip_with(vars, inputs, &Tree.zip_with(&1, &2, grow))
    settings = opts |> Keyword.delete(:mesh) |> Keyword.put_new(:device_id, 0) |> Settings.new()
    layout = %{mesh: mesh.shape, inputs: Enum.concat(inputs), outputs: outputs}

    {vars,
     %{settings | program: Keyword.merge(settings.program, layout: layout, lazy_transfers: false)}}
  end

  defp specs!(specs, _vars) when not is_list(specs) do
    raise ArgumentError,
          "input_shardings are required for sharding: a list with one for each argument, " <>
            "such as [%{0 => [0]}, %{}]. Got: #{inspect(specs)}"
  end

  defp specs!(specs, vars) when length(specs) == length(vars), do: specs

  defp specs!(specs, vars) do
    raise ArgumentError,
          "expected #{length(vars)} input sharding configuration(s), got #{length(specs)}. " <>
            "Each argument that holds tensors has one"
  end

  defp resolve({spec, var}, at, mesh),
    do: Spec.resolve_all!(spec, var, mesh, "argument #{at + 1}")

  @doc "Returns the program with its partition in place of its graphs, and the cuts of each result."
  @spec partition(Program.t(), term(), layout()) :: {Program.t(), [Spec.cuts()]}
  def partition(program, template, %{mesh: mesh} = layout) do
    arguments = List.to_tuple(layout.inputs)

    inputs =
      for input <- program.inputs do
        if is_integer(input),
          do: elem(arguments, input),
          else: List.duplicate([], tuple_size(elem(Value.spec(input), 1)))
      end

    asked = Spec.resolve!(layout.outputs, template, mesh, {"the result", "output"})
    Enum.zip_with(Tree.leaves(template), asked, &(&2 && Spec.even!(&1, &2, mesh, "the result")))

    {ref, outputs} =
      Native.ok!(Native.mesh_partition(program.graphs, Tuple.to_list(mesh), inputs, asked))

    {%{program | graphs: ref}, outputs}
  end

  @doc "Compiles `result`, a container of expressions of the parameters in `arguments`."
  @spec new(term(), [term()], Settings.t()) :: t()
  def new(result, arguments, %Settings{client: client} = settings) do
    %{mesh: mesh} = layout = settings.program[:layout]
    {clients, whole} = {Spec.clients!(mesh, client), Template.new(result)}

    {program, outputs} =
      result
      |> Program.new([client: client, arguments: arguments] ++ settings.program)
      |> partition(whole, layout)

    opts = [cache: settings.cache, memory_budget: program.memory_budget]

    compile =
      &%{Executable.compile(program.graphs, [client: &1] ++ opts) | layers: program.layers}

    executables = Enum.map(clients, compile)

    template =
      Tree.zip_with(whole, outputs, fn it, cuts -> Spec.resize(it, cuts, mesh, &div/2) end)

    %__MODULE__{
      partition: program.graphs,
      executables: executables,
      inputs: Enum.with_index(executables, &inputs(program, &1, &2)),
      arity: length(layout.inputs),
      callbacks: program.callbacks,
      sources: program.sources,
      template: template
    }
  end

  # Captured tensors and the device's position are copied to it once, and not for each call.
  defp inputs(program, %{client: client} = executable, position) do
    own =
      Enum.zip_with(program.inputs, executable.inputs, fn
        argument, spec when is_integer(argument) -> {argument, spec}
        captured, _spec -> Backend.backend_copy(captured, Backend, client: client).data.buffer
      end)

    own ++ [Buffer.from_binary(<<position::little-64>>, {:s, 64}, {}, client: client)]
  end

  @doc "Takes, for each device, functions that give its tensors. Returns each device's result."
  @spec run(t(), [[(-> Value.tensor())]], map()) :: [term()]
  def run(%__MODULE__{executables: executables} = sharded, args_list, hooks) do
    sources =
      [executables, sharded.inputs, args_list]
      |> Enum.zip()
      |> Enum.with_index(fn {executable, inputs, args}, device ->
        args = arguments!(args, sharded.arity, device)
        Enum.map(inputs, &source(&1, args, {sharded, device, executable.client}))
      end)

    on_call = fn id, buffers, _specs ->
      Callback.invoke(sharded.callbacks[id], buffers, %{hooks: hooks})
    end

    sharded.partition
    |> Run.run_on_mesh(executables, sources, on_call)
    |> Enum.map(&Template.fill(sharded.template, &1))
  rescue
    error in ArgumentError ->
      Freed.reraise!(error, __STACKTRACE__, fn ->
        for {args, device} <- Enum.with_index(args_list),
            {at, _spec} <- hd(sharded.inputs),
            do: {name(sharded, at, device), Enum.at(args, at).()}
      end)
  end

  defp arguments!(args, arity, _device) when length(args) == arity, do: List.to_tuple(args)

  defp arguments!(args, arity, device) do
    raise ArgumentError,
          "the arguments for device #{device} hold #{length(args)} tensors, and those for device 0 hold #{arity}"
  end

  defp source(%Buffer{} = buffer, _args, _place), do: Buffer.stored(buffer).ref

  defp source({at, spec}, args, {sharded, device, client}) do
    tensor = elem(args, at).()

    if Value.spec(tensor) != spec do
      raise ArgumentError,
            "#{name(sharded, at, device)} is a #{Value.describe(tensor)} tensor, and that for device 0 is " <>
              "a #{Format.tensor(spec)}. All shards of a tensor must have one type and shape"
    end

    source = Placement.source(tensor)

    if Compat.donated?(tensor) and Placement.on?(tensor, client),
      do: {:donate, source},
      else: source
  end

  defp name(sharded, at, device),
    do: "#{Map.get(ArgumentNames.all(sharded.names), at, "an argument")} for device #{device}"
end
