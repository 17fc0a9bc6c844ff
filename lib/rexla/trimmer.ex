defmodule Rexla.Trimmer do
  @moduledoc false
  # Gives back the memory that stays idle from one tick to the next. Freeing GPU memory waits for
  # the card, so this is a process that nobody calls.

  use GenServer
  alias Rexla.{Device, Native}

  # Guessed.
  @tick_ms 1000

  @spec start_link(term()) :: GenServer.on_start()
  def start_link(_), do: GenServer.start_link(__MODULE__, nil, name: __MODULE__)

  @impl true
  def init(nil), do: {:ok, Process.send_after(self(), :tick, @tick_ms)}

  @impl true
  def handle_info(:tick, _timer) do
    Enum.each(Device.opened(), &Native.ok!(Native.memory_trim(&1)))
    {:noreply, Process.send_after(self(), :tick, @tick_ms)}
  end
end
