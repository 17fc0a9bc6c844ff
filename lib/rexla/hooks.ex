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

  @doc "Keeps `any?/0` true while `fun` runs."
  @spec during((-> result)) :: result when result: term()
  def during(fun) do
    Rexla.Application.running!()
    ticket = GenServer.call(__MODULE__, :hold, :infinity)

    try do
      fun.()
    after
      GenServer.cast(__MODULE__, {:release, ticket})
    end
  end

  @impl true
  def init(nil) do
    attachers = if Rexla.Telemetry.available?(), do: [{:telemetry, :attach_many, 4}], else: []
    session = ControlWord.flag_calls(attachers)
    state = %{session: session, holders: MapSet.new(), word: nil}
    ControlWord.put_flag(needed?(state))
    {:ok, wait(state)}
  end

  @impl true
  def handle_call(:hold, {pid, _}, state) do
    ticket = Process.monitor(pid)
    ControlWord.put_flag(true)
    {:reply, ticket, update_in(state.holders, &MapSet.put(&1, ticket))}
  end

  @impl true
  def handle_cast({:release, ticket}, state) do
    Process.demonitor(ticket, [:flush])
    {:noreply, update_in(state.holders, &MapSet.delete(&1, ticket))}
  end

  @impl true
  def handle_info({:DOWN, ticket, _, _, _}, state), do: handle_cast({:release, ticket}, state)

  # A word that has moved since the last tick may be that of a handler on its way into the table.
  def handle_info(:tick, state) do
    case {needed?(state), any?()} do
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

  defp needed?(state), do: MapSet.size(state.holders) > 0 or Rexla.Telemetry.attached?()
end
