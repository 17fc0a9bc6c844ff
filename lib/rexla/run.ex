defmodule Rexla.Run do
  @moduledoc false
  # Drives the resumable executor from the calling process. The native side comes back at each
  # host call. Meanwhile it monitors the process, or comes back every few milliseconds, so a process
  # that is killed stops its run.

  alias Rexla.{Buffer, Collector, Executable, Hooks, Native, Recording, Telemetry}

  @typedoc """
  A buffer's reference, or bytes as a device holds them. The native side checks only their size.
  An argument that is `{:donate, ref}` is deallocated when the run starts.
  """
  @type source :: reference() | {:donate, reference()} | bitstring()
  @type on_call :: (non_neg_integer(), [Buffer.t()], [Executable.spec()] -> [source()])

  @remedies Collector.remedies()

  # So few take up less than the terms around them, which the VM's collector does see. Guessed.
  @uncounted_bytes 256

  @spec run(Executable.t(), [source()], on_call() | nil) :: [Buffer.t()]
  def run(executable, sources, on_call) do
    if Hooks.any?(),
      do: observed(executable, fn -> execute(Recording.timed(executable), sources, on_call) end),
      else: execute(executable, sources, on_call)
  end

  @doc """
  Runs a partition, given its executable and its arguments for each device of the mesh. Returns the
  results of each. Host calls are made once, with buffers of the first device.
  """
  @spec run_on_mesh(reference(), [Executable.t()], [[source()]], on_call()) :: [[Buffer.t()]]
  def run_on_mesh(partition, [first | _] = executables, sources, on_call) do
    execute = &execute_on_mesh(partition, &1, sources, on_call)

    if Hooks.any?(),
      do: observed(first, fn -> execute.(Enum.map(executables, &Recording.timed/1)) end),
      else: execute.(executables)
  end

  defp observed(executable, execute) do
    Rexla.Application.running!()
    Telemetry.span(executable, execute)
  end

  defp execute_on_mesh(partition, [first | _] = executables, sources, on_call) do
    devices = Enum.zip_with(executables, sources, &{&1.ref, &2})
    started = Collector.call!(fn -> Native.mesh_start(partition, devices) end)
    refs = continue(started, first.client, on_call, @remedies)

    {results, []} =
      Enum.map_reduce(executables, refs, fn %{outputs: specs, client: client}, refs ->
        {own, others} = Enum.split(refs, length(specs))
        Collector.count(first.output_bytes, client)
        {buffers(own, specs, client), others}
      end)

    results
  end

  defp execute(executable, sources, on_call) do
    %{ref: ref, client: client, outputs: specs, output_bytes: bytes} = executable
    if bytes > @uncounted_bytes, do: Collector.recycle(bytes, client)

    refs =
      case Native.advance(ref, sources) do
        {:ok, {:done, refs}} -> refs
        reply -> reply |> progress(ref, sources) |> continue(client, on_call, @remedies)
      end

    if bytes > @uncounted_bytes, do: Collector.count(bytes, client)
    buffers(refs, specs, client)
  end

  # `remedies` are those left for finding memory. Each slice that ends well restores them all.
  defp continue({:done, refs}, _client, _on_call, _remedies), do: refs

  defp continue({:stalled, run, shortage}, client, on_call, remedies) do
    case Collector.remedy(shortage, remedies) do
      left when is_list(left) ->
        run |> advance(nil) |> continue(client, on_call, left)

      {:error, _} ->
        Native.ok!(Native.abandon(run))
        raise Native.exception(shortage)
    end
  end

  defp continue({:failed, shortage}, _client, _on_call, _remedies),
    do: raise(Native.exception(shortage))

  defp continue({:long, run}, client, on_call, remedies) do
    case advance_apart(run) do
      {:stalled, _, _} = stalled -> continue(stalled, client, on_call, remedies)
      progress -> continue(progress, client, on_call, @remedies)
    end
  end

  defp continue({:yield, run}, client, on_call, _remedies),
    do: run |> advance(nil) |> continue(client, on_call, @remedies)

  defp continue({:call, run, id, refs, arg_specs, result_specs}, client, on_call, _remedies) do
    args = Enum.zip_with(refs, arg_specs, &Buffer.adopt(&1, &2, client))

    run
    |> abandon_on_failure(fn -> advance(run, on_call.(id, args, result_specs)) end)
    |> continue(client, on_call, @remedies)
  end

  defp advance(target, sources), do: progress(Native.advance(target, sources), target, sources)

  defp progress(reply, target, sources) do
    case reply do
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

  defp buffers([ref | refs], [{type, shape} | specs], %{device_id: id} = client) do
    buffer = %Buffer{type: type, shape: shape, client: client, device_id: id, ref: ref}
    [buffer | buffers(refs, specs, client)]
  end
end
