defmodule Rexla.Application do
  @moduledoc false
  # Starts the servers behind locks, logs, caches and memory, and owns their tables. It opens no
  # device.

  use Application

  @impl true
  def start(_type, _args) do
    Rexla.Cache.create_tables()
    Rexla.Sweeper.create_tables()

    children = [
      Rexla.Lock,
      Rexla.Log,
      Rexla.CodeVersion,
      Rexla.Hooks,
      Rexla.Sweeper,
      Rexla.Trimmer
    ]

    Supervisor.start_link(children, strategy: :one_for_one, name: Rexla.Supervisor)
  end

  # `System.halt/1` stops no application. Then the native code's exit handler stops the threads.
  @impl true
  def prep_stop(state) do
    Enum.each(Rexla.Device.opened(), &Rexla.Native.client_stop/1)
    state
  end

  # From here on each run takes the path that asks whether the application is running.
  @impl true
  def stop(_state), do: Rexla.ControlWord.put_flag(true)

  @spec running?() :: boolean()
  def running?, do: Process.whereis(Rexla.Supervisor) != nil

  @spec running!() :: :ok
  def running!, do: if(running?(), do: :ok, else: stopped!())

  @spec stopped!() :: no_return()
  def stopped! do
    raise Rexla.Error,
      reason: :unavailable,
      message:
        "the :rexla application is not running. Start it with Application.ensure_all_started(:rexla)"
  end
end
