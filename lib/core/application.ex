defmodule Rexla.Application do
  @moduledoc false
  # Starts the lock server and the log forwarder, and owns the caches. It opens no device.

  use Application

  @impl true
  def start(_type, _args) do
    Rexla.Cache.create_tables()
    Supervisor.start_link([Rexla.Lock, Rexla.Log], strategy: :one_for_one, name: Rexla.Supervisor)
  end
end
