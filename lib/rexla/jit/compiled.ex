defmodule Rexla.Jit.Compiled do
  @moduledoc false
  # A compiled function: an executable, and the way from Nx's arguments to its own and back.
  #
  # It holds its program too, encoded, so that another node can compile it for a device of its own
  # with no tracing and no help from this one. It holds no expression and is cheap to copy.
  # Custom calls were chosen for this node's device, so the encoded program has their default bodies
  # instead, and then its own `:remote_callbacks`.

  import Rexla.Remote, only: [is_remote: 1]
  alias Rexla.{Backend, Cache, Callback, Client, Compat, Compilation, Executable, Freed}
  alias Rexla.Jit.{ArgumentNames, Settings}
  alias Rexla.{Placement, Program, Remote, Run, Template, Value}

  @enforce_keys [
    :id,
    :executable,
    :encoded,
    :inputs,
    :callbacks,
    :remote_callbacks,
    :sources,
    :template
  ]
  defstruct [:names | @enforce_keys]

  @type t :: %__MODULE__{
          id: reference(),
          executable: Executable.t(),
          encoded: [binary()],
          inputs: [non_neg_integer() | Value.tensor()],
          callbacks: %{non_neg_integer() => Callback.t()},
          remote_callbacks: %{non_neg_integer() => Callback.t()} | nil,
          sources: [Rexla.CustomCall.Source.t()],
          template: term(),
          names: ArgumentNames.t() | nil
        }

  @doc "Compiles `result`, a container of expressions of the parameters in `arguments`."
  @spec new(term(), [term()], Settings.t()) :: t()
  def new(result, arguments, %Settings{client: client} = settings) do
    lower = &Program.new(result, &1 ++ [client: client, arguments: arguments] ++ settings.program)
    program = lower.([])
    portable = if program.sources != [], do: lower.(custom_calls: :skip)
    {graphs, opts} = {program.graphs, memory_budget: program.memory_budget}
    executable = Executable.compile(graphs, [client: client, cache: settings.cache] ++ opts)

    %__MODULE__{
      id: make_ref(),
      executable: %{executable | layers: program.layers},
      encoded: :erlang.term_to_iovec({(portable || program).graphs, opts}),
      inputs: resident(program.inputs, client),
      callbacks: program.callbacks,
      remote_callbacks: portable && portable.callbacks,
      sources: program.sources,
      template: Template.new(result)
    }
  end

  @doc "The function itself on the node that compiled it, and its twin for `opts` on any other."
  @spec here(t(), keyword()) :: t()
  def here(%{executable: executable} = compiled, _opts) when not is_remote(executable),
    do: compiled

  def here(%{id: id} = compiled, opts) do
    client = Remote.client!(opts)

    Cache.fetch(:rexla_jit, {id, client}, fn ->
      decode = fn -> compiled.encoded |> IO.iodata_to_binary() |> :erlang.binary_to_term() end
      compile = fn {graphs, opts} -> Executable.compile(graphs, [client: client] ++ opts) end
      {executable, _} = Compilation.measure(id, decode, compile)
      executable = %{executable | layers: compiled.executable.layers}
      callbacks = compiled.remote_callbacks || compiled.callbacks
      inputs = resident(compiled.inputs, client)
      %{compiled | executable: executable, inputs: inputs, callbacks: callbacks}
    end)
  end

  @doc "`args` are functions that give the tensors. Those of unused arguments are never called."
  @spec run(t(), [(-> Value.tensor())], map()) :: term()
  def run(%__MODULE__{executable: executable} = compiled, args, hooks) do
    {args, client} = {List.to_tuple(args), executable.client}

    sources =
      Enum.map(compiled.inputs, fn
        position when is_integer(position) -> argument(elem(args, position).(), client)
        captured -> Placement.source(captured)
      end)

    call = %{hooks: hooks, argument: &lazy_argument(compiled, &1, elem(args, &1).())}
    on_call = fn id, buffers, _specs -> Callback.invoke(compiled.callbacks[id], buffers, call) end
    Template.fill(compiled.template, Run.run(executable, sources, on_call))
  rescue
    error in ArgumentError ->
      Freed.reraise!(error, __STACKTRACE__, fn ->
        used = compiled.inputs |> Enum.filter(&is_integer/1) |> Enum.sort()
        args = List.to_tuple(args)
        named(compiled, Stream.map(used, &{&1, elem(args, &1).()}))
      end)
  end

  defp lazy_argument(compiled, position, tensor) do
    if Freed.freed?(tensor), do: Freed.check!(named(compiled, [{position, tensor}]))
    Placement.operand(tensor, compiled.executable.client)
  end

  defp named(%{names: nil}, _tensors), do: []

  defp named(compiled, tensors) do
    names = ArgumentNames.all(compiled.names)
    Stream.map(tensors, fn {at, tensor} -> {Map.get(names, at, "an argument"), tensor} end)
  end

  # Of a tensor that is elsewhere only a copy is used, and the original is left alone.
  defp argument(tensor, client) do
    source = Placement.operand(tensor, client)

    if Compat.donated?(tensor) and Placement.on?(tensor, client),
      do: {:donate, source},
      else: source
  end

  # A captured tensor is copied to the device once, and not for each call.
  @spec resident([non_neg_integer() | Value.tensor()], Client.t()) :: [term()]
  defp resident(inputs, client) do
    for input <- inputs do
      if is_integer(input), do: input, else: Backend.backend_copy(input, Backend, client: client)
    end
  end
end
