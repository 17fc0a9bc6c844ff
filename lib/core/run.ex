defmodule Rexla.Run do
  @moduledoc false
  # Drives the resumable executor from the calling process. The native side comes back at each
  # host call and every few tens of milliseconds, so a process that is killed stops its run.

  alias Rexla.{Buffer, Collector, Executable, Native}

  @typedoc "A buffer's reference, or bytes as a device holds them. The native side checks only their size."
  @type source :: reference() | bitstring()
  @type on_call :: (non_neg_integer(), [Buffer.t()], [Executable.spec()] -> [source()])

  @spec run(Executable.t(), [source()], on_call() | nil) :: [Buffer.t()]
  def run(executable, sources, on_call) do
    # Nothing has called the host before the first step returns, so that step can be repeated.
    fn -> advance(executable.ref, sources) end
    |> Collector.retrying()
    |> continue(executable, on_call)
  end

  defp continue(progress, executable, on_call) do
    case Native.ok!(progress) do
      {:done, refs} ->
        adopt(refs, executable.outputs, executable.client)

      {:yield, run} ->
        run |> advance(nil) |> continue(executable, on_call)

      {:call, run, id, refs, arg_specs, result_specs} ->
        args = adopt(refs, arg_specs, executable.client)
        results = abandon_on_failure(run, fn -> on_call.(id, args, result_specs) end)
        run |> advance(results) |> continue(executable, on_call)
    end
  end

  defp advance(target, sources) do
    case Native.advance(target, sources) do
      {:ok, :dirty_cpu} -> Native.advance_dirty_cpu(target, sources)
      {:ok, :dirty_io} -> Native.advance_dirty_io(target, sources)
      progress -> progress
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

  defp adopt(refs, specs, client), do: Enum.zip_with(refs, specs, &Buffer.adopt(&1, &2, client))
end
