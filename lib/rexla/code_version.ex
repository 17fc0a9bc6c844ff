defmodule Rexla.CodeVersion do
  @moduledoc false
  # Tells when code has been replaced, since a traced function may have called any module.
  #
  # The VM announces no such thing, and a warm call can afford no message. So a trace pattern on the
  # BIFs that load and delete code adds one to the VM's trace control word, which anyone can read in
  # nanoseconds, and which has moved by the time that the loader returns. Only when it has moved
  # does this server compare the checksums of the loaded modules with those that it saw last.

  use GenServer
  alias Rexla.{Cache, ControlWord}

  @loaders [finish_loading: 1, finish_after_on_load: 2, delete_module: 1]

  @opaque t :: integer()

  @spec start_link(term()) :: GenServer.on_start()
  def start_link(_), do: GenServer.start_link(__MODULE__, nil, name: __MODULE__)

  @doc "Changes whenever any module is loaded or deleted. While it stands, so does `current/0`."
  @spec loads() :: non_neg_integer()
  defdelegate loads, to: ControlWord, as: :read

  @doc """
  Changes when a module has been replaced or deleted, and not when one is first loaded. All that
  was cached under `Rexla.Cache.traced/2` is then evicted.
  """
  @spec current() :: t()
  def current do
    :ets.lookup_element(__MODULE__, loads(), 2, nil) ||
      GenServer.call(__MODULE__, :refresh, :infinity)
  rescue
    ArgumentError -> Rexla.Application.stopped!()
  end

  @impl true
  def init(nil) do
    :ets.new(__MODULE__, [:named_table, read_concurrency: true])
    session = ControlWord.count_calls(for {name, arity} <- @loaders, do: {:erlang, name, arity})
    # Code may have changed unseen before a restart.
    ControlWord.count()
    {:ok, %{session: session, loads: nil, version: nil, checksums: nil}}
  end

  @impl true
  def handle_call(:refresh, _from, state) do
    loads = loads()
    state = if loads == state.loads, do: state, else: refresh(state, loads)
    {:reply, state.version, state}
  end

  defp refresh(state, loads) do
    # The code server answers only after it has finished a load that has been counted.
    loaded = Enum.reject(:code.all_loaded(), &temporary?/1)
    checksums = Map.new(loaded, fn {module, _file} -> {module, checksum(module)} end)

    same? =
      state.checksums != nil and
        Enum.all?(state.checksums, fn {module, sum} -> checksums[module] == sum end) and
        Enum.all?(loaded, &(is_map_key(state.checksums, elem(&1, 0)) or harmless?(&1)))

    if not same?, do: Cache.evict_traced()
    version = if same?, do: state.version, else: System.unique_integer()
    :ets.delete(__MODULE__, state.loads)
    :ets.insert(__MODULE__, {loads, version})
    %{state | loads: loads, version: version, checksums: checksums}
  end

  # Elixir runs scripts and module bodies in modules that come and go. Only closures lead into
  # those, and a closure holds the checksum of its own code.
  defp temporary?({module, _file}), do: match?("elixir_compiler_" <> _, Atom.to_string(module))

  defp checksum(module) do
    module.module_info(:md5)
  rescue
    UndefinedFunctionError -> nil
  end

  # Whether a module that is new since the last look leaves every earlier trace right. It may have
  # been replaced already.
  defp harmless?({module, file}),
    do: not (:erlang.check_old_code(module) or overrides_fallback?(module, file))

  # An implementation with no file did not exist before, so a protocol may have used that for `Any`.
  defp overrides_fallback?(module, file) do
    file == [] and function_exported?(module, :__impl__, 1) and
      not Protocol.consolidated?(module.__impl__(:protocol))
  rescue
    UndefinedFunctionError -> true
  end
end
