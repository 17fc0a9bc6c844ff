# Soaks a Bumblebee serving: requests of mixed shapes, timeouts that kill callers, and background jobs.
# It fails on a wrong result, or unless latency and resident memory hold flat.
#
#     scripts/bench serving [SECONDS]
Code.require_file("support.exs", __DIR__)
Code.require_file("../test/core/support.exs", __DIR__)

defmodule Bench.Serving.Load do
  @moduledoc "The work. It draws from fixed sets of shapes, so that every interval has the same mix."

  import Nx.Defn
  alias Examples.MiniLM

  @lengths [16, 32, 64]
  @words ~w(the cat sleeps on a sofa while interest rates rose again in march and nobody knew why)
  @max_inline_batch 3

  @doc "Starts the serving, and compiles all that the load needs. Returns what a caller needs."
  @spec prepare() :: map()
  def prepare do
    model = MiniLM.load(Rexla.Client.fetch!().name)
    {:ok, tokenizer} = Bumblebee.load_tokenizer(MiniLM.repository())
    opts = [output_attribute: :hidden_state, output_pool: :mean_pooling]
    opts = [defn_options: [compiler: Rexla]] ++ opts
    serving = &Bumblebee.Text.text_embedding(model, tokenizer, &1 ++ opts)

    batched = serving.(compile: [batch_size: 4, sequence_length: @lengths])
    {:ok, _} = Nx.Serving.start_link(serving: batched, name: __MODULE__, batch_timeout: 5)

    # A caller that is killed stops its own run of this one, and only abandons a batch of the other.
    :persistent_term.put(__MODULE__, serving.([]))

    for count <- [3, 9, 20, 28, 45, 60], into: %{} do
      text = @words |> Stream.cycle() |> Enum.take(count) |> Enum.join(" ")
      [expected | _] = Enum.flat_map(1..@max_inline_batch, &embed(:inline, text, &1))
      {text, expected}
    end
  end

  @doc "Sends requests for ever. Tells `owner` the time of each that had no timeout, and of each kill."
  @spec call(pid(), map()) :: no_return()
  def call(owner, references) do
    {text, expected} = Enum.random(references)

    {how, copies} =
      Enum.random(batched: 1, batched: 2, batched: 5, inline: 1, inline: 2, inline: 3)

    request = fn -> Enum.each(embed(how, text, copies), &check!(&1, expected)) end
    timeout = if :rand.uniform(3) == 1, do: :rand.uniform(60), else: :infinity

    case {:timer.tc(fn -> within(timeout, request) end), timeout} do
      {{time, :done}, :infinity} -> send(owner, {:latency, time})
      {{_, :killed}, _} -> send(owner, {:count, :killed_requests})
      _ -> :ok
    end

    Process.sleep(:rand.uniform(100))
    call(owner, references)
  end

  @doc "Runs background jobs for ever, each until it ends or its time is up."
  @spec work(pid()) :: no_return()
  def work(owner) do
    for job <- Enum.shuffle(jobs()) do
      outcome = within(50 + :rand.uniform(1000), job)
      send(owner, {:count, if(outcome == :done, do: :finished_jobs, else: :killed_jobs)})
      Process.sleep(:rand.uniform(200))
    end

    work(owner)
  end

  defp jobs do
    [
      fn -> Nx.to_number(pairwise(ramp({4_000}))) end,
      fn -> Nx.to_number(pairwise(ramp({200_000}))) end,
      fn -> Nx.to_number(endless(ramp({256, 256}))) end,
      fn -> Nx.to_binary(elem(Nx.LinAlg.svd(Nx.sin(ramp({150, 150}))), 1)) end,
      fn -> Nx.to_binary(elem(Nx.LinAlg.svd(Nx.sin(ramp({1500, 1500}))), 1)) end,
      &burst/0
    ]
  end

  # Leaves a survivor and a short binary behind, in a table that holds the last few of each.
  defp burst do
    x = ramp({500_000})
    tensor = Enum.random(for step <- 1..40, do: Nx.add(x, step))
    :ets.insert(__MODULE__, {:rand.uniform(4), tensor, Nx.to_binary(x, limit: 100)})
  end

  defp ramp(shape), do: Nx.divide(Nx.iota(shape, type: :f32), 1000)

  defnp pairwise(a), do: Nx.sum(Nx.sum(Nx.exp(-Nx.abs(Nx.new_axis(a, 1) - a)), axes: [1]))

  defnp endless(x), do: Nx.sum(while(x, Nx.all(x > -2), do: Nx.tanh(Nx.dot(x, x))))

  defp embed(how, text, copies) do
    texts = List.duplicate(text, copies)

    results =
      case how do
        :batched -> Nx.Serving.batched_run(__MODULE__, texts)
        :inline -> Nx.Serving.run(:persistent_term.get(__MODULE__), texts)
      end

    Enum.map(results, &Nx.to_flat_list(&1.embedding))
  end

  # Padding changes the order of sums, and a GPU may use TF32.
  defp check!(embedding, expected) do
    error = Examples.relative_error(embedding, expected)
    if error > 1.0e-2, do: raise("an embedding is off by #{error}")
  end

  defp within(timeout, fun) do
    task = Task.async(fn -> fun.() && :done end)
    if Task.yield(task, timeout) || Task.shutdown(task, :brutal_kill), do: :done, else: :killed
  end
end

defmodule Bench.Serving do
  @moduledoc "Watches the load, and compares the last third of the intervals with the first."

  alias Bench.Serving.Load

  @intervals 12
  @callers 3
  @sample_ms 250

  # How much higher the last third may be. Guessed, from the spread between intervals.
  @limits [p50: 1.25, p99: 1.5, resident: 1.05]

  @columns [
    second: "second",
    requests: "timed",
    killed_requests: "killed",
    p50: "p50 ms",
    p90: "p90 ms",
    p99: "p99 ms",
    finished_jobs: "jobs",
    killed_jobs: "killed",
    resident: "RSS MiB",
    peak: "max RSS",
    reserved: "reserved",
    vm: "VM heaps"
  ]

  @spec main(pos_integer()) :: :ok
  def main(seconds) do
    Nx.global_default_backend(Rexla.Backend)
    Nx.Defn.global_default_options(compiler: Rexla)
    :ets.new(Load, [:named_table, :public])
    {owner, references} = {self(), Load.prepare()}
    :erlang.garbage_collect()

    start(0, fn -> Load.work(owner) end)
    for seed <- 1..@callers, do: start(seed, fn -> Load.call(owner, references) end)

    IO.puts("#{Rexla.Client.fetch!().description}, #{seconds} s. Memory is each interval's mean.")

    line(Keyword.values(@columns))
    length = div(seconds * 1000, @intervals)
    # Threads start and the jobs compile.
    watch(max(length, 10_000))

    intervals =
      for at <- 1..@intervals do
        events = watch(length)
        row = Map.put(summary(events), :second, div(at * length, 1000))
        line(for {key, _} <- @columns, do: row[key])
        events
      end

    [first, _, last] = Enum.chunk_every(intervals, div(@intervals, 3))
    [first, last] = Enum.map([first, last], &summary(Enum.concat(&1)))
    flat = for {key, limit} <- @limits, do: flat?(key, first[key], last[key], limit)
    System.halt(if Enum.all?(flat), do: 0, else: 1)
  end

  defp start(seed, fun), do: spawn_link(fn -> :rand.seed(:exsss, seed) && fun.() end)

  defp flat?(key, first, last, limit) do
    flat? = is_number(first) and is_number(last) and last <= first * limit

    IO.puts(
      "#{@columns[key]}: #{first} in the first third and #{last} in the last, " <>
        if(flat?, do: "which is flat", else: "which is NOT within #{limit} times")
    )

    flat?
  end

  defp watch(milliseconds) do
    deadline = System.monotonic_time(:millisecond) + milliseconds

    Stream.repeatedly(fn -> Process.sleep(@sample_ms) && memory() ++ messages() end)
    |> Enum.reduce_while([], fn events, all ->
      {if(System.monotonic_time(:millisecond) < deadline, do: :cont, else: :halt), events ++ all}
    end)
  end

  defp memory do
    %{reserved: reserved} = Rexla.Client.get_memory_statistics(Rexla.Client.fetch!())

    bytes = [
      resident: Rexla.CoreSupport.resident(),
      reserved: reserved,
      vm: :erlang.memory(:total)
    ]

    for {key, count} <- bytes, do: {key, div(count, 1024 * 1024)}
  end

  defp messages do
    receive do
      {:latency, microseconds} -> [{:latency, Float.round(microseconds / 1000, 1)} | messages()]
      {:count, _} = count -> [count | messages()]
    after
      0 -> []
    end
  end

  defp summary(events) do
    all = &Enum.sort(Keyword.get_values(events, &1))
    zeros = %{killed_requests: 0, finished_jobs: 0, killed_jobs: 0}

    zeros
    |> Map.merge(Enum.frequencies(all.(:count)))
    |> Map.merge(Map.new([:resident, :reserved, :vm], &{&1, mean(all.(&1))}))
    |> Map.merge(%{
      requests: length(all.(:latency)),
      p50: percentile(all.(:latency), 50),
      p90: percentile(all.(:latency), 90),
      p99: percentile(all.(:latency), 99),
      peak: List.last(all.(:resident))
    })
  end

  # Memory has one level during a large job and another between them, and a median jumps between the two.
  defp mean(values), do: div(Enum.sum(values), length(values))

  defp percentile(sorted, rank), do: Enum.at(sorted, div(length(sorted) * rank, 100), "none")
  defp line(cells), do: IO.puts(Enum.map(cells, &String.pad_leading(to_string(&1), 9)))
end

case Enum.map(System.argv(), &Integer.parse/1) do
  [] -> Bench.Serving.main(600)
  [{seconds, ""}] when seconds > 0 -> Bench.Serving.main(seconds)
  _ -> Mix.raise("usage: scripts/bench serving [SECONDS]")
end
