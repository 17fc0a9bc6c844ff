defmodule Rexla.Run do
  @moduledoc false
  # Drives the resumable executor from the calling process. The native side comes back at each
  # host call and every few tens of milliseconds, so a process that is killed stops its run.

  alias Rexla.{Buffer, Collector, Executable, Native}

  @typedoc """
  A buffer's reference, or bytes as a device holds them. The native side checks only their size.
  An argument that is `{:donate, ref}` is deallocated when the run starts.
  """
  @type source :: reference() | {:donate, reference()} | bitstring()
  @type on_call :: (non_neg_integer(), [Buffer.t()], [Executable.spec()] -> [source()])

  @spec run(Executable.t(), [source()], on_call() | nil) :: [Buffer.t()]
  def run(executable, sources, on_call) do
    %Executable{ref: ref, client: client, output_bytes: bytes} = executable
    if client.platform == :host, do: Collector.recycle(bytes)
    ref |> advance(sources) |> continue(executable, on_call, Collector.remedies())
  end

  # `remedies` are those left for finding memory. Each slice that ends well restores them all.
  defp continue({:done, refs}, executable, _on_call, _remedies) do
    %Executable{outputs: specs, client: client, output_bytes: bytes} = executable
    Collector.count(bytes, client.ref)
    buffers(refs, specs, client)
  end

  defp continue({:stalled, run, shortage}, executable, on_call, remedies) do
    case Collector.remedy(shortage, remedies) do
      left when is_list(left) ->
        run |> advance(nil) |> continue(executable, on_call, left)

      {:error, _} ->
        Native.ok!(Native.abandon(run))
        raise Native.exception(shortage)
    end
  end

  defp continue({:failed, shortage}, _executable, _on_call, _remedies),
    do: raise(Native.exception(shortage))

  defp continue({:long, run}, executable, on_call, remedies) do
    case advance_apart(run) do
      {:stalled, _, _} = stalled -> continue(stalled, executable, on_call, remedies)
      progress -> continue(progress, executable, on_call, Collector.remedies())
    end
  end

  defp continue({:yield, run}, executable, on_call, _remedies),
    do: run |> advance(nil) |> continue(executable, on_call, Collector.remedies())

  defp continue({:call, run, id, refs, arg_specs, result_specs}, executable, on_call, _remedies) do
    args = Enum.zip_with(refs, arg_specs, &Buffer.adopt(&1, &2, executable.client))

    run
    |> abandon_on_failure(fn -> advance(run, on_call.(id, args, result_specs)) end)
    |> continue(executable, on_call, Collector.remedies())
  end

  defp advance(target, sources) do
    case Native.advance(target, sources) do
      {:ok, :dirty_cpu} ->
        Collector.call!(fn -> Native.advance_dirty_cpu(target, sources) end)

      {:ok, :dirty_io} ->
        Collector.call!(fn -> Native.advance_dirty_io(target, sources) end)

      {:ok, progress} ->
        progress

      {:error, {:out_of_memory, _, _}} ->
        Collector.call!(fn -> Native.advance(target, sources) end)

      {:error, reason} ->
        raise Native.exception(reason)
    end
  end

  defp advance_apart(run) do
    tag = make_ref()
    :ok = Native.ok!(Native.advance_apart(run, tag))

    receive do
      {^tag, progress} -> Native.ok!(progress)
    end
  end

  # Frees the run's buffers now, and not at some later garbage collection.
  defp abandon_on_failure(run, fun) do
    fun.()
  catch
    kind, reason ->
      Native.ok!(Native.abandon(run))
      :erlang.raise(kind, reason, __STACKTRACE__)
  end

  defp buffers([], [], _client), do: []

  defp buffers([ref | refs], [{type, shape} | specs], client),
    do: [
      %Buffer{type: type, shape: shape, client: client, ref: ref} | buffers(refs, specs, client)
    ]
end
