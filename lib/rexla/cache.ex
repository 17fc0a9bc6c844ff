defmodule Rexla.Cache do
  @moduledoc false
  # Caches that spare a caller the tracing and lowering of what it has run before, bounded in entries
  # and in the bytes that their values hold. A hit takes no lock. Callers that miss together compute
  # once, and a failure is not kept.

  alias Rexla.{Buffer, Config, Device, Executable, Native}

  # Eager ops have their own table, so that their churn never evicts a model.
  @capacities [rexla_eager: 4096, rexla_jit: 1024, rexla_recompilations: 1024, rexla_closures: 16]

  # For each table, at least the bytes of its values.
  @totals __MODULE__.Totals

  @type table :: :rexla_eager | :rexla_jit | :rexla_recompilations | :rexla_closures

  @spec create_tables() :: :ok
  def create_tables do
    for table <- [@totals | Keyword.keys(@capacities)],
        do: :ets.new(table, [:named_table, :public, read_concurrency: true])

    :ok
  end

  @spec member?(table(), term()) :: boolean()
  def member?(table, key), do: entry(table, key) != nil

  @doc "The value, or `nil`."
  @spec get(table(), term()) :: term()
  def get(table, key), do: lookup(table, key, fn -> nil end)

  @spec fetch(table(), term(), (-> value)) :: value when value: term()
  def fetch(table, key, compute), do: lookup(table, key, fn -> miss(table, key, compute) end)

  @doc "The key of a value that holds only for this version of the loaded code."
  @spec traced(Rexla.CodeVersion.t(), term()) :: term()
  def traced(version, key), do: {:traced, version, key}

  @spec evict_traced() :: :ok
  def evict_traced do
    for {table, _} <- @capacities, do: :ets.match_delete(table, {{:traced, :_, :_}, :_, :_})
    :ok
  end

  @doc "Evicts all that holds at least `bytes`, here and in each device's cache of executables."
  @spec evict_large(pos_integer()) :: :ok
  def evict_large(bytes) do
    for {table, _} <- @capacities,
        do: :ets.select_delete(table, [{{:_, :_, :"$1"}, [{:>=, :"$1", bytes}], [true]}])

    Enum.each(Device.opened(), &Native.ok!(Native.memory_forget(&1, bytes)))
  end

  @doc "The number of entries of each table, and about the bytes that they hold."
  @spec sizes() :: [{table(), non_neg_integer(), non_neg_integer()}]
  def sizes do
    for {table, _} <- @capacities do
      bytes = :ets.select(table, [{{:_, :_, :"$1"}, [], [:"$1"]}])
      {table, length(bytes), Enum.sum(bytes)}
    end
  end

  @doc "About the bytes that a term keeps alive, on the heap and on devices."
  @spec weigh(term()) :: non_neg_integer()
  def weigh(term), do: weigh(term, 0)

  defp miss(table, key, compute) do
    Rexla.Lock.hold({table, key}, fn ->
      lookup(table, key, fn -> insert(table, key, compute.()) end)
    end)
  end

  defp lookup(table, key, on_miss) do
    case entry(table, key) do
      {last_use, value} ->
        touch(last_use)
        value

      nil ->
        on_miss.()
    end
  end

  defp entry(table, key) do
    :ets.lookup_element(table, key, 2, nil)
  rescue
    ArgumentError -> Rexla.Application.stopped!()
  end

  defp insert(table, key, value) do
    {bytes, budget, capacity} = {weigh(value), Config.cache_bytes!(), @capacities[table]}
    # No eviction makes room for a value that overruns the budget, so that one is an extra.
    room = if bytes > budget, do: budget, else: budget - bytes
    last_use = :atomics.new(1, [])
    touch(last_use)

    Rexla.Lock.hold(table, fn ->
      total = :ets.lookup_element(@totals, table, 2, 0)

      total =
        cond do
          :ets.info(table, :size) >= capacity -> keep_recent(table, div(capacity, 2), room)
          total > room -> keep_recent(table, capacity, room)
          true -> total
        end

      :ets.insert(@totals, {table, total + bytes})
      :ets.insert(table, {key, {last_use, value}, bytes})
    end)

    value
  end

  defp touch(last_use), do: :atomics.put(last_use, 1, :erlang.monotonic_time())

  # From the most recent down, keeps each entry that fits. Returns the bytes of those.
  defp keep_recent(table, count, room) do
    table
    |> :ets.select([{{:"$1", {:"$2", :_}, :"$3"}, [], [{{:"$1", :"$2", :"$3"}}]}])
    |> Enum.sort_by(&:atomics.get(elem(&1, 1), 1), :desc)
    |> Enum.reduce({0, 0}, fn
      {_, _, bytes}, {kept, total} when kept < count and total + bytes <= room ->
        {kept + 1, total + bytes}

      {key, _, _}, acc ->
        :ets.delete(table, key)
        acc
    end)
    |> elem(1)
  end

  # This walks what the table is about to copy, so it costs no more than that.
  defp weigh(%Executable{bytes: bytes}, sum), do: sum + bytes
  defp weigh(%Buffer{type: type, shape: shape}, sum), do: sum + Buffer.bytes({type, shape})
  defp weigh([head | tail], sum), do: weigh(tail, weigh(head, sum + 16))
  defp weigh(term, sum) when is_tuple(term), do: weigh(Tuple.to_list(term), sum)
  defp weigh(term, sum) when is_map(term), do: weigh(Map.to_list(term), sum)
  defp weigh(term, sum) when is_function(term), do: weigh(Function.info(term, :env), sum)
  defp weigh(term, sum) when is_bitstring(term), do: sum + byte_size(term)
  defp weigh(_term, sum), do: sum
end
