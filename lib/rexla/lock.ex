defmodule Rexla.Lock do
  @moduledoc false
  # A lock for each key. The work runs in the caller, so its exceptions surface there, and a
  # holder that dies passes the lock on.

  use GenServer

  @spec start_link(term()) :: GenServer.on_start()
  def start_link(_), do: GenServer.start_link(__MODULE__, nil, name: __MODULE__)

  @spec hold(term(), (-> result)) :: result when result: term()
  def hold(key, fun) do
    Rexla.Application.running!()
    ticket = GenServer.call(__MODULE__, {:acquire, key}, :infinity)

    try do
      fun.()
    after
      GenServer.cast(__MODULE__, {:release, ticket})
    end
  end

  @doc "The persistent term `key`, from `compute` if it is not there yet. A failure is not kept."
  @spec once(term(), (-> value)) :: value when value: term()
  def once(key, compute) do
    with nil <- :persistent_term.get(key, nil) do
      # Nx may call the backend while a project compiles, before any application has started.
      {:ok, _} = Application.ensure_all_started(:rexla)

      hold(key, fn ->
        :persistent_term.get(key, nil) || tap(compute.(), &:persistent_term.put(key, &1))
      end)
    end
  end

  # `held` maps each holder's monitor to its key, and `waiting` each held key to its queue.
  @impl true
  def init(nil), do: {:ok, %{held: %{}, waiting: %{}}}

  @impl true
  def handle_call({:acquire, key}, from, state) do
    case state.waiting do
      %{^key => queue} -> {:noreply, put_in(state.waiting[key], queue ++ [from])}
      %{} -> {:noreply, grant(state, key, [from])}
    end
  end

  @impl true
  def handle_cast({:release, ticket}, state) do
    Process.demonitor(ticket, [:flush])
    {:noreply, release(state, ticket)}
  end

  @impl true
  def handle_info({:DOWN, ticket, _, _, _}, state), do: {:noreply, release(state, ticket)}

  defp release(state, ticket) do
    case pop_in(state.held[ticket]) do
      {nil, state} -> state
      {key, state} -> grant(state, key, state.waiting[key])
    end
  end

  defp grant(state, key, []), do: %{state | waiting: Map.delete(state.waiting, key)}

  defp grant(state, key, [{pid, _} = from | queue]) do
    ticket = Process.monitor(pid)
    GenServer.reply(from, ticket)
    %{held: Map.put(state.held, ticket, key), waiting: Map.put(state.waiting, key, queue)}
  end
end
