defmodule Rexla.Cache do
  @moduledoc false
  # Bounded caches that spare a caller the tracing and lowering of what it has run before.
  # A hit takes no lock. Callers that miss together compute once, and a failure is not kept.

  # Eager ops have their own table, so that their churn never evicts a model.
  @capacities [rexla_eager: 4096, rexla_jit: 1024]

  @type table :: :rexla_eager | :rexla_jit

  @spec create_tables() :: :ok
  def create_tables do
    for {table, _} <- @capacities,
        do: :ets.new(table, [:named_table, :public, read_concurrency: true])

    :ok
  end

  @spec member?(table(), term()) :: boolean()
  def member?(table, key), do: :ets.member(table, key)

  @spec fetch(table(), term(), (-> value)) :: value when value: term()
  def fetch(table, key, compute), do: lookup(table, key, fn -> miss(table, key, compute) end)

  defp miss(table, key, compute) do
    Rexla.Lock.hold({table, key}, fn ->
      lookup(table, key, fn -> insert(table, key, compute.()) end)
    end)
  end

  defp lookup(table, key, on_miss) do
    case :ets.lookup_element(table, key, 2, nil) do
      {last_use, value} ->
        touch(last_use)
        value

      nil ->
        on_miss.()
    end
  end

  defp insert(table, key, value) do
    if :ets.info(table, :size) >= @capacities[table], do: evict_older_half(table)
    last_use = :atomics.new(1, [])
    touch(last_use)
    :ets.insert(table, {key, {last_use, value}})
    value
  end

  defp touch(last_use), do: :atomics.put(last_use, 1, :erlang.monotonic_time())

  defp evict_older_half(table) do
    entries = :ets.select(table, [{{:"$1", {:"$2", :_}}, [], [{{:"$1", :"$2"}}]}])

    entries
    |> Enum.sort_by(fn {_, last_use} -> :atomics.get(last_use, 1) end)
    |> Enum.take(div(length(entries), 2))
    |> Enum.each(fn {key, _} -> :ets.delete(table, key) end)
  end
end
