defmodule Rexla.Evaluated.Garbage do
  @moduledoc false
  # Frees the dead results of a `defn` that runs op by op, where a compiled one would free each after
  # its last use. The expression makes the heap too large for `Rexla.Collector` to collect often, and
  # a result that waits for a deep operand grows old, so that only a full collection finds it.

  alias Rexla.{Client, Device}

  # A collection is due when the results since the last have this many bytes, or one part in this
  # many of the device's live bytes and the heap's, if that is more. Guessed.
  @min_bytes 4 * 1024 * 1024
  @live_parts 4

  # Collections take at most one part in this many of the time. Guessed.
  @time_parts 10

  # A smaller tensor is not worth a collection of its own. Guessed.
  @min_released_bytes 1024 * 1024

  @deferred {__MODULE__, :deferred}

  @doc "Called before an op whose result has `bytes`."
  @spec collect(non_neg_integer(), Client.t()) :: :ok
  def collect(bytes, client) do
    now = System.monotonic_time()
    {left, earliest} = Process.get(__MODULE__) || {allowance(client), now}

    {left, earliest} =
      if left <= 0 and now >= earliest, do: collect_now(now, client), else: {left, earliest}

    Process.put(__MODULE__, {left - bytes, earliest})
    :ok
  end

  @doc "Called when an op is deferred, which then holds its operands until it is collected."
  @spec deferring() :: term()
  def deferring, do: Process.put(@deferred, true)

  @doc "Called after a tensor of `bytes` is deallocated, which such a dead op must not keep alive."
  @spec release(non_neg_integer()) :: boolean() | nil
  def release(bytes) do
    if bytes >= @min_released_bytes && Process.delete(@deferred) do
      :erlang.garbage_collect()
      :erlang.yield()
    end
  end

  defp collect_now(start, client) do
    :erlang.garbage_collect()
    taken = System.monotonic_time() - start
    # Destructors run when the scheduler next gets a turn.
    :erlang.yield()
    {allowance(client), start + taken * @time_parts}
  end

  defp allowance(client) do
    {_, words} = Process.info(self(), :total_heap_size)
    live = Device.statistics(client.ref).in_use + words * :erlang.system_info(:wordsize)
    max(@min_bytes, div(live, @live_parts))
  end
end
