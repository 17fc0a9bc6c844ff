defmodule Rexla.Recording do
  @moduledoc false
  # Times the launches of runs, and knows which executable and which process each belongs to.
  #
  # While a recording is open, every run in the VM goes to it. `Rexla.Hooks` has those that are open,
  # and tells a run when to look for them.

  alias Rexla.{Executable, Hooks, Native}

  @enforce_keys [:ref, :table]
  defstruct @enforce_keys

  @type t :: %__MODULE__{ref: reference(), table: :ets.table()}

  @typedoc "A step that launches: its program, the kernel's position there, and its last slot."
  @type site :: {pos_integer(), non_neg_integer(), non_neg_integer()}

  @typedoc "Programs are in the order of their first runs. Times are in microseconds."
  @type contents :: %{
          programs: [{pos_integer(), Executable.t()}],
          processes: %{pos_integer() => String.t()},
          totals: [{site(), launches :: pos_integer(), time :: float()}],
          spans: [{site(), process :: pos_integer(), start :: float(), time :: float()}]
        }

  @doc "Calls `fun` with a new recording, which lasts as long as the call."
  @spec with_new((t() -> result)) :: result when result: term()
  def with_new(fun) do
    table = :ets.new(__MODULE__, [:public, read_concurrency: true])

    try do
      fun.(%__MODULE__{ref: Native.ok!(Native.profile_start()), table: table})
    after
      :ets.delete(table)
    end
  end

  @doc "Calls `fun`. The runs that any process starts meanwhile go to the recording."
  @spec while_open(t(), (-> result)) :: result when result: term()
  def while_open(recording, fun), do: Hooks.during(recording, fun)

  @doc "The executable to run: a twin if any recording is open."
  @spec timed(Executable.t()) :: Executable.t()
  def timed(executable) do
    # All runs take the locks of overlapping recordings in one order.
    open = Enum.sort(for %__MODULE__{} = recording <- Hooks.notes(), do: recording)
    %{executable | ref: Enum.reduce(open, executable.ref, &attach_if_alive(&1, executable, &2))}
  end

  @doc "A twin of the executable, whose runs go to the recording as those of the calling process."
  @spec twin(t(), Executable.t()) :: Executable.t()
  def twin(recording, executable),
    do: %{executable | ref: attach(recording, executable, executable.ref)}

  @spec programs(t()) :: [{pos_integer(), Executable.t()}]
  def programs(%{table: table}), do: numbered(table, :program)

  @doc "Waits for the launches so far."
  @spec read(t()) :: contents()
  def read(%{ref: ref, table: table} = recording) do
    {totals, spans} = Native.ok!(Native.profile_read(ref))
    processes = Map.new(numbered(table, :process))
    %{programs: programs(recording), processes: processes, totals: totals, spans: spans}
  end

  defp attach_if_alive(recording, executable, ref) do
    attach(recording, executable, ref)
  rescue
    # The recording has just ended, and its table with it.
    ArgumentError -> ref
  end

  defp attach(%{ref: recording, table: table}, executable, ref) do
    program = number(table, {:program, executable.ref}, fn -> executable end)
    process = number(table, {:process, self()}, &own_name/0)
    Native.ok!(Native.profile_twin(recording, ref, {program, process}))
  end

  defp number(table, key, describe) do
    with nil <- :ets.lookup_element(table, key, 2, nil) do
      :ets.insert_new(table, {key, System.unique_integer([:positive, :monotonic]), describe.()})
      :ets.lookup_element(table, key, 2)
    end
  end

  defp numbered(table, kind) do
    for [number, it] <- Enum.sort(:ets.match(table, {{kind, :_}, :"$1", :"$2"})), do: {number, it}
  end

  defp own_name do
    case Process.info(self(), :registered_name) do
      {_, []} -> inspect(self())
      {_, name} -> inspect(name)
    end
  end
end
