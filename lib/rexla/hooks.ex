defmodule Rexla.Hooks do
  @moduledoc false
  # Tells a run whether it may have more to do than run: emit telemetry, be recorded, or refuse
  # because the application has stopped.
  #
  # Asking `:telemetry` for its handlers would be a good part of a small op's time. So any call that
  # attaches one raises the flag of `Rexla.ControlWord`, and this server lowers it when it has found
  # no use for it. A flag that is up for nothing costs only time.

  use GenServer
  alias Rexla.ControlWord

  # Far longer than attaching a handler takes. Guessed.
  @tick_ms 500

  @spec start_link(term()) :: GenServer.on_start()
  def start_link(_), do: GenServer.start_link(__MODULE__, nil, name: __MODULE__)

  @spec any?() :: boolean()
  defdelegate any?, to: ControlWord, as: :flag?

  @doc "Keeps `any?/0` true, and `note` among `notes/0`, while `fun` runs."
  @spec during(term(), (-> result)) :: result when result: term()
  def during(note, fun) do
    Rexla.Application.running!()
    ticket = GenServer.call(__MODULE__, {:hold, note}, :infinity)

    try do
      fun.()
    after
      release(ticket)
    end
  end

  @spec notes() :: [term()]
  def notes, do: for({_, pid, note} <- :ets.tab2list(__MODULE__), Process.alive?(pid), do: note)

  defp release(ticket) do
    GenServer.call(__MODULE__, {:release, ticket}, :infinity)
  catch
    # The application has stopped meanwhile.
    :exit, _ -> :ok
  end

  @impl true
  def init(nil) do
    attachers = if Rexla.Telemetry.available?(), do: [{:telemetry, :attach_many, 4}], else: []
    session = ControlWord.flag_calls(attachers)
    :ets.new(__MODULE__, [:named_table, read_concurrency: true])
    ControlWord.put_flag(needed?())
    {:ok, wait(%{session: session, word: nil})}
  end

  @impl true
  def handle_call({:hold, note}, {pid, _}, state) do
    ticket = Process.monitor(pid)
    :ets.insert(__MODULE__, {ticket, pid, note})
    ControlWord.put_flag(true)
    {:reply, ticket, state}
  end

  def handle_call({:release, ticket}, _from, state) do
    Process.demonitor(ticket, [:flush])
    {:reply, :ets.delete(__MODULE__, ticket), state}
  end

  @impl true
  def handle_info({:DOWN, ticket, _, _, _}, state) do
    :ets.delete(__MODULE__, ticket)
    {:noreply, state}
  end

  # A word that has moved since the last tick may be that of a handler on its way into the table.
  def handle_info(:tick, state) do
    case {needed?(), any?()} do
      {true, false} -> ControlWord.put_flag(true)
      {false, true} -> if ControlWord.read() == state.word, do: ControlWord.put_flag(false)
      _ -> :ok
    end

    {:noreply, wait(state)}
  end

  defp wait(state) do
    Process.send_after(self(), :tick, @tick_ms)
    %{state | word: ControlWord.read()}
  end

  defp needed?, do: :ets.info(__MODULE__, :size) > 0 or Rexla.Telemetry.attached?()
end
