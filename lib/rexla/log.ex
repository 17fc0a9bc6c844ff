defmodule Rexla.Log do
  @moduledoc false
  # Hands the native code's `tracing` events to Logger. Those below `config :rexla, :log_level`
  # are dropped in Rust, before they are formatted.

  use GenServer
  require Logger
  alias Rexla.{Native, Options}

  @spec start_link(term()) :: GenServer.on_start()
  def start_link(_), do: GenServer.start_link(__MODULE__, nil, name: __MODULE__)

  @impl true
  def init(nil) do
    level = Application.get_env(:rexla, :log_level, :info)
    Options.choice!(level, :log_level, [:error, :warning, :info, :debug])
    Native.ok!(Native.log_to(self(), level))
    {:ok, nil}
  end

  @impl true
  def handle_info({:log, level, message}, nil) do
    Logger.log(level, message)
    {:noreply, nil}
  end
end
