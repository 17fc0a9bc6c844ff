defmodule Rexla.Sweeper do
  @moduledoc false
  # Makes the full collections that free buffers in old heaps and in processes that never call Rexla.
  #
  # It does so when a device's bytes in use pass a mark, which it then sets some way above what
  # survived; when a process that took buffers falls quiet; and when memory has run out. The VM does
  # not say who holds a buffer, so the likely and the cheap go first, and a process that has not run
  # since its last collection here is left alone.

  use GenServer
  alias Rexla.{Device, Native}

  @holders __MODULE__.Holders
  @marks __MODULE__.Marks

  # Guessed.
  @tick_ms 1000
  @min_slack 128 * 1024 * 1024

  # Large heaps are collected less often, for up to this much more garbage. Guessed.
  @slack_per_heap_word 16
  @max_slack_for_heaps 512 * 1024 * 1024

  # Visiting a process costs about as much as collecting this many words. Guessed.
  @words_per_visit 4096

  # A process in a dirty NIF cannot be collected until that returns. Guessed.
  @collection_timeout_ms 1000
  @words_per_ms 10_000

  # Work that nobody waits for takes at most one part in this many of the time. Guessed.
  @rest_factor 20

  @spec create_tables() :: :ok
  def create_tables do
    :ets.new(@holders, [:named_table, :public, write_concurrency: true])
    :ets.new(@marks, [:named_table, :public, read_concurrency: true])
    :ok
  end

  @spec start_link(term()) :: GenServer.on_start()
  def start_link(_), do: GenServer.start_link(__MODULE__, nil, name: __MODULE__)

  @doc "Notes that the calling process takes buffers."
  @spec enrol() :: boolean()
  def enrol, do: :ets.insert_new(@holders, {self(), nil})

  @spec crowded?(reference()) :: boolean()
  def crowded?(device), do: in_use(device) > mark(device)

  @doc "Collects processes until `device` is well under its mark, or else moves the mark."
  @spec relieve(reference()) :: :ok
  def relieve(device), do: GenServer.call(__MODULE__, {:relieve, device}, :infinity)

  @doc "Collects the caller and these others, waits until their dead buffers are free, and resets the marks."
  @spec collect(:holders | :everyone) :: :ok
  def collect(whom), do: GenServer.call(__MODULE__, {:collect, whom}, :infinity)

  # The state maps each process that was collected to its reductions just afterwards.
  @impl true
  def init(nil) do
    Native.ok!(Native.memory_collect_with(self()))
    Process.send_after(self(), :tick, @tick_ms)
    {:ok, %{}}
  end

  @impl true
  def handle_call({:relieve, device}, _from, swept), do: {:reply, :ok, relieve(device, swept)}

  def handle_call({:collect, whom}, {caller, _}, swept) do
    pids = if whom == :holders, do: Enum.uniq([caller | holders()]), else: Process.list()
    {:reply, :ok, collect(survey(pids, %{}), swept)}
  end

  @impl true
  def handle_info(:tick, swept) do
    {microseconds, swept} = :timer.tc(fn -> tick(swept) end)
    Process.send_after(self(), :tick, max(@tick_ms, div(microseconds * @rest_factor, 1000)))
    {:noreply, swept}
  end

  # A launch has found no room. A process that is in a NIF may be waiting for that launch.
  def handle_info(:collect, swept),
    do: {:noreply, Process.list() |> survey(%{}) |> Enum.reject(& &1.native?) |> collect(swept)}

  def handle_info({:garbage_collect, _late, _}, swept), do: {:noreply, swept}

  defp collect(processes, swept) do
    swept = sweep(processes, swept)
    Native.ok!(Native.memory_settle())
    :ets.delete_all_objects(@marks)
    swept
  end

  defp tick(swept) do
    swept = Map.filter(swept, fn {pid, _} -> Process.alive?(pid) end)
    quiet = for holder <- :ets.tab2list(@holders), quiet?(holder), do: elem(holder, 0)
    swept = quiet |> survey(swept) |> Enum.reject(& &1.native?) |> sweep(swept)

    Enum.reduce(Device.opened(), swept, fn device, swept ->
      lower_mark(device)
      relieve(device, swept)
    end)
  end

  defp quiet?({pid, before}) do
    now = reductions(pid)
    if now, do: :ets.insert(@holders, {pid, now}), else: :ets.delete(@holders, pid)
    now == before
  end

  defp relieve(device, swept) do
    if crowded?(device) do
      target = mark(device) - div(@min_slack, 2)
      budget = :erlang.system_info(:process_count) * @words_per_visit
      holders = holders()
      {cheap, costly} = holders |> survey(swept) |> Enum.split_with(&(&1.words <= budget))
      others = fn -> survey(Process.list() -- holders, swept) end

      groups = [fn -> cheap end, others, fn -> costly end]
      {swept, words} = sweep_until(groups, fn -> in_use(device) <= target end, swept, 0)
      :ets.insert(@marks, {device, next_mark(device, words), words})
      swept
    else
      swept
    end
  end

  defp sweep_until([group | groups], enough?, swept, words) do
    processes = Enum.reject(group.(), & &1.native?)
    {swept, words} = {sweep(processes, swept), words + Enum.sum_by(processes, & &1.words)}

    if groups == [] or enough?.(),
      do: {swept, words},
      else: sweep_until(groups, enough?, swept, words)
  end

  # Those of `pids` that are alive and have run since they were swept.
  defp survey(pids, swept) do
    for pid <- pids,
        pid != self(),
        count = reductions(pid),
        count != swept[pid],
        info = Process.info(pid, [:total_heap_size, :current_function]) do
      native? = match?({:rexla_nif, _, _}, info[:current_function])
      %{pid: pid, words: info[:total_heap_size], native?: native?}
    end
  end

  defp sweep([], swept), do: swept

  defp sweep(processes, swept) do
    request = make_ref()
    for %{pid: pid} <- processes, do: :erlang.garbage_collect(pid, async: {request, pid})
    timeout = @collection_timeout_ms + div(Enum.sum_by(processes, & &1.words), @words_per_ms)
    swept = await(request, length(processes), timeout, swept)
    await_destructors()
    swept
  end

  defp await(_request, 0, _patience, swept), do: swept

  defp await(request, count, timeout, swept) do
    receive do
      {:garbage_collect, {^request, pid}, _} ->
        await(request, count - 1, timeout, Map.put(swept, pid, reductions(pid)))
    after
      timeout -> swept
    end
  end

  # A collection only queues destructors, on its scheduler. This statistic is gathered through the
  # same queue of every other scheduler, and yielding gives our own a turn.
  defp await_destructors do
    Enum.each(1..2, fn _ ->
      :erlang.statistics(:garbage_collection)
      :erlang.yield()
    end)
  end

  # `words` is what the last sweep for this device cost.
  defp next_mark(device, words) do
    live = in_use(device)
    for_heaps = min(words * @slack_per_heap_word, @max_slack_for_heaps)
    live + Enum.max([@min_slack, div(live, 4), for_heaps])
  end

  defp lower_mark(device) do
    for {_, mark, words} <- :ets.lookup(@marks, device),
        do: :ets.insert(@marks, {device, min(mark, next_mark(device, words)), words})
  end

  defp mark(device), do: :ets.lookup_element(@marks, device, 2, @min_slack)
  defp in_use(device), do: Device.statistics(device).in_use
  defp holders, do: :ets.select(@holders, [{{:"$1", :_}, [], [:"$1"]}])
  defp reductions(pid), do: with({_, count} <- Process.info(pid, :reductions), do: count)
end
