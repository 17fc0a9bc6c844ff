defmodule Rexla.Executable do
  @moduledoc ~S'''
  A graph compiled for one client.

  `:inputs` and `:outputs` hold the `{type, shape}` of each argument and result, and `:bytes` is
  about how much memory its constants and code take. The ops and the text form
  are described in [Graphs](graphs.md).

  ## Examples

      iex> executable = Rexla.Executable.compile("""
      ...> graph main(%x: u8[3]) {
      ...>   %y = add %x, %x
      ...>   return %y
      ...> }
      ...> """)
      iex> [sum] = Rexla.Executable.run(executable, [<<1, 2, 3>>])
      iex> Rexla.Buffer.to_binary(sum)
      <<2, 4, 6>>

  '''

  alias Rexla.{Buffer, Client, Collector, Config, Freed, Native, Options, Packing, Run}

  # A compilation that takes longer logs its progress. Guessed.
  @progress_after_ms 3000

  @derive {Inspect, only: [:inputs, :outputs, :client]}
  @enforce_keys [:inputs, :outputs, :client, :bytes, :output_bytes, :ref]
  defstruct @enforce_keys ++ [:layers]

  @typedoc "The type and shape of an argument or a result."
  @type spec :: {Buffer.type(), Buffer.shape()}
  @type t :: %__MODULE__{
          inputs: [spec()],
          outputs: [spec()],
          client: Client.t(),
          bytes: non_neg_integer(),
          output_bytes: non_neg_integer(),
          ref: reference(),
          layers: binary() | nil
        }

  @typedoc """
  An op's name, the positions of its operands, its attributes, and its result's type if declared.

  An attribute is a number (`:nan`, `:infinity` and `:neg_infinity` included), an atom, a binary,
  a `t:spec/0` or a list of those.
  """
  @type statement :: {atom(), [non_neg_integer()], keyword(), spec() | nil}

  @typedoc "A graph's statements, and the positions of those that it returns."
  @type graph :: {[statement()], [non_neg_integer()]}

  @typedoc "A buffer on any device, or the bytes of one."
  @type argument :: Buffer.t() | bitstring()

  @doc """
  Compiles a program for the client that `opts` name. See `Rexla.Client` for them.

  The program is a text, or a list of graphs of which the last is the entry and the others are
  loop bodies and branches. Compiling the same program again finds it in a cache.

  ## Options

    * `:cache` - `true` by default. With `false` no cache is read or written. With a path, a GPU's
      machine code is also kept in that file; the host has none to keep
    * `:memory_budget` - the bytes that a run should stay within, beyond its arguments

  ## Examples

      iex> x = {:parameter, [], [], {{:u, 8}, {3}}}
      iex> Rexla.Executable.compile([{[x, {:sum, [0], [axes: [0]], nil}], [1]}]).outputs
      [{{:u, 8}, {}}]

  """
  @spec compile(String.t() | [graph()] | reference(), keyword()) :: t()
  def compile(program, opts \\ []) do
    client = Client.fetch!(opts)
    cache = Options.cache!(Keyword.get(opts, :cache, true))
    program = {program, Options.memory_budget!(opts[:memory_budget])}
    watching = {@progress_after_ms, Config.variable("REXLA_DUMP")}

    {ref, inputs, outputs, bytes} =
      Collector.call!(fn -> Native.compile(client.ref, program, cache, watching) end)

    %__MODULE__{
      inputs: inputs,
      outputs: outputs,
      client: client,
      bytes: bytes,
      output_bytes: Enum.sum_by(outputs, &Buffer.bytes/1),
      ref: ref
    }
  end

  @doc """
  Runs the executable and returns its results. Arguments that are elsewhere are copied to its device.

  If the calling process is killed, the run stops and its memory is freed.

  ## Options

    * `:callbacks` - a map from the `id` of each `host_call` to a function. It is called in the
      calling process with a list of buffers, and returns a list of `t:argument/0`. For a call that
      has no results, it may return anything
    * `:donate` - the positions of arguments to give up. Each of those buffers is deallocated, for
      every process, when the run starts. The run frees its memory after the last use, or writes a
      result there, unless a copy, a binary or another run still shares it
  """
  @spec run(t(), [argument()], keyword()) :: [Buffer.t()]
  def run(%__MODULE__{} = executable, args, opts \\ []) when is_list(args) do
    callbacks = Keyword.get(opts, :callbacks, %{})
    if not is_map(callbacks), do: Options.refuse!(callbacks, :callbacks, "a map")

    sources = args |> sources!(executable.inputs, "argument") |> donate!(opts[:donate] || [])

    Run.run(executable, sources, fn id, buffers, specs ->
      results = callback!(callbacks, id).(buffers)
      if specs == [], do: [], else: results!(results, specs, id)
    end)
  rescue
    error in ArgumentError ->
      Freed.reraise!(error, __STACKTRACE__, fn ->
        Enum.with_index(args, &{"argument #{&2}", &1})
      end)
  end

  # EXLA has these two, so code that was renamed may call them.
  @doc false
  @spec dump(t()) :: no_return()
  def dump(_executable), do: unstored!("dump/1")

  @doc false
  @spec load(Client.t(), term()) :: no_return()
  def load(_client, _dumped), do: unstored!("load/2")

  @spec unstored!(String.t()) :: no_return()
  defp unstored!(name) do
    raise ArgumentError,
          "Rexla does not support Executable.#{name}. Keep the program and compile it again; " <>
            "the option cache: path keeps a GPU's machine code in a file"
  end

  defp donate!(sources, []), do: sources

  defp donate!(sources, positions) do
    valid = 0..(length(sources) - 1)//1

    if not (is_list(positions) and Enum.all?(positions, &(&1 in valid))),
      do: Options.refuse!(positions, :donate, "a list of positions below #{length(sources)}")

    donated = MapSet.new(positions)

    for {source, position} <- Enum.with_index(sources) do
      if is_reference(source) and position in donated, do: {:donate, source}, else: source
    end
  end

  defp callback!(callbacks, id) do
    case callbacks do
      %{^id => callback} when is_function(callback, 1) -> callback
      %{} -> raise ArgumentError, ":callbacks has no function of one argument for host call #{id}"
    end
  end

  defp results!(results, specs, id) do
    sources = sources!(results, specs, "result")
    Freed.check!(Enum.with_index(results, &{"result #{&2} of host call #{id}", &1}))
    sources
  end

  defp sources!(values, specs, kind) when length(values) == length(specs) do
    for {{value, {type, shape}}, position} <- Enum.with_index(Enum.zip(values, specs)) do
      case value do
        %Buffer{type: ^type, shape: ^shape} ->
          Buffer.stored(value).ref

        data when is_bitstring(data) ->
          Packing.to_device(data, {type, shape})

        other ->
          raise ArgumentError,
                "expected #{kind} #{position} to be a binary or a buffer of type " <>
                  "#{inspect(type)} and shape #{inspect(shape)}, got: #{inspect(other)}"
      end
    end
  end

  defp sources!(values, specs, kind) do
    raise ArgumentError, "expected a list of #{length(specs)} #{kind}s, got: #{inspect(values)}"
  end
end
