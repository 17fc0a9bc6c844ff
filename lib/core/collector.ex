defmodule Rexla.Collector do
  @moduledoc false
  # The garbage collector sees a buffer as a few words, so dead buffers of any size could pile up
  # in a process. This collects the calling process by the device bytes that it has taken.

  @least_bytes 64 * 1024 * 1024
  # A collection costs in proportion to the heap, so a process with a large one waits longer.
  @bytes_per_heap_word 64

  @doc "Notes that the process has been given `bytes` of device memory."
  @spec count(non_neg_integer()) :: :ok
  def count(bytes) do
    total = Process.get(__MODULE__, 0) + bytes

    if total >= @least_bytes and total >= heap_words() * @bytes_per_heap_word,
      do: collect(),
      else: Process.put(__MODULE__, total)

    :ok
  end

  @doc "Calls a NIF that has no side effects, and once more after a collection if memory ran out."
  @spec retrying((-> Rexla.Native.result())) :: Rexla.Native.result()
  def retrying(call) do
    with {:error, {:out_of_memory, _, _}} <- call.() do
      collect()
      call.()
    end
  end

  defp heap_words, do: self() |> Process.info(:total_heap_size) |> elem(1)

  defp collect do
    Process.delete(__MODULE__)
    :erlang.garbage_collect()
  end
end
