defmodule Rexla.Collector do
  @moduledoc false
  # The garbage collector sees a buffer as a few words, so dead buffers of any size could pile up.
  # This runs in each process that takes buffers, and collects it by their bytes. A large heap gets only
  # minor collections, whose cost does not grow with its old data. `Rexla.Sweeper` gets the rest.

  alias Rexla.{Cache, Client, Native, Sweeper}

  # A process looks at the device each time that it has taken this much more. Guessed.
  @step_bytes 1024 * 1024
  @nursery_bytes 64 * @step_bytes

  # A full collection of this takes about a millisecond. Guessed.
  @small_heap_words 256 * 1024

  # Results that are smaller leave enough garbage on the heap for the VM to collect them in time.
  # Guessed.
  @min_recycled_bytes 16 * 1024

  # A minor collection costs less than writing this many bytes outside the processor's caches, and
  # each word that survives it less than this many more. Guessed.
  @bytes_per_collection 256 * 1024
  @bytes_per_word 256

  # The bytes of results since the last such collection, less those that it must be worth.
  @surplus __MODULE__.Surplus

  # Each costs more than the one before it.
  @remedies [:holders, :everyone, :caches]

  @type remedy :: :holders | :everyone | :caches

  @doc "Notes that the process has been given `bytes` of the memory of `client`."
  @spec count(non_neg_integer(), Client.t()) :: :ok
  def count(bytes, client) do
    before = Process.get(__MODULE__, 0)
    total = before + bytes
    Process.put(__MODULE__, total)
    if div(total, @step_bytes) != div(before, @step_bytes), do: review(total, client.ref)
    :ok
  end

  @doc """
  Called before a run whose results have `bytes`. On the host it frees earlier results that have died,
  if that is cheap, so that the new ones go where those were: to memory that is still in a cache.
  """
  @spec recycle(non_neg_integer(), Client.t()) :: :ok
  def recycle(bytes, client) when bytes < @min_recycled_bytes or client.platform != :host,
    do: :ok

  def recycle(bytes, _client) do
    surplus =
      with surplus when surplus >= 0 <- Process.get(@surplus, -@bytes_per_collection),
           do: -collect_early()

    Process.put(@surplus, surplus + bytes)
    :ok
  end

  @doc "Calls a NIF that changes nothing when it fails, again while that may find it memory."
  @spec call!((-> Native.result()), [remedy()]) :: term()
  def call!(call, remedies \\ @remedies) do
    with {:error, {:out_of_memory, _, _} = shortage} <- call.(),
         left when is_list(left) <- remedy(shortage, remedies) do
      call!(call, left)
    else
      {:ok, value} -> value
      error -> Native.ok!(error)
    end
  end

  @spec remedies() :: [remedy()]
  def remedies, do: @remedies

  @doc "Applies the next of `remedies` and returns the rest, or the error if that cannot help."
  @spec remedy({:out_of_memory, String.t(), map()}, [remedy()]) :: [remedy()] | {:error, term()}
  def remedy(shortage, []), do: {:error, shortage}

  def remedy({_, _, bytes} = shortage, _remedies)
      when bytes.requested > bytes.free + bytes.in_use, do: {:error, shortage}

  def remedy(_shortage, [remedy | left]) do
    Rexla.Application.running!()
    if remedy == :caches, do: Cache.evict_large(@step_bytes)
    Sweeper.collect(if remedy == :holders, do: :holders, else: :everyone)
    left
  end

  defp review(total, device) do
    Rexla.Application.running!()
    Sweeper.enrol()
    crowded? = Sweeper.crowded?(device)

    if crowded? or total >= @nursery_bytes do
      Process.put(__MODULE__, 0)
      collect(if small_heap?(), do: :major, else: :minor)
    end

    if crowded? and Sweeper.crowded?(device), do: Sweeper.relieve(device)
  end

  # Returns the bytes of results that the next must be worth. Frequent collections make tensors old
  # before their time, and only a small heap gets the full ones that would free those.
  defp collect_early do
    if small_heap?() do
      collect(:minor)
      {_, info} = Process.info(self(), :garbage_collection_info)
      @bytes_per_collection + info[:recent_size] * @bytes_per_word
    else
      @bytes_per_collection
    end
  end

  defp small_heap?, do: elem(Process.info(self(), :total_heap_size), 1) <= @small_heap_words

  defp collect(type) do
    :erlang.garbage_collect(self(), type: type)
    # Destructors run when the scheduler next gets a turn.
    :erlang.yield()
  end
end
