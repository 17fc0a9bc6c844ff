defmodule Rexla.Recent do
  @moduledoc false
  # What the calling process has lately taken from `Rexla.Cache`. Hashing a key and copying a value
  # out of a table take longer than a small run. Here a few keys are compared, and nothing is shared.
  #
  # Nothing evicts an entry but later ones of its group, so only those that hold little may be kept.

  alias Rexla.Cache

  # Guessed.
  @per_group 8
  @max_bytes 128 * 1024

  @doc "The value, or `nil`."
  @spec get(atom(), term()) :: term()
  def get(group, key) do
    case :erlang.get(__MODULE__) do
      %{^group => entries} -> find(entries, key)
      _ -> nil
    end
  end

  @doc "Whether an entry with these parts may be kept. This walks all of them."
  @spec light?(term()) :: boolean()
  def light?(parts), do: Cache.weigh(parts) <= @max_bytes

  @spec put(atom(), term(), term()) :: :ok
  def put(group, key, value) do
    groups = Process.get(__MODULE__, %{})
    entries = Enum.take([{key, value} | Map.get(groups, group, [])], @per_group)
    Process.put(__MODULE__, Map.put(groups, group, entries))
    :ok
  end

  defp find([{key, value} | _], key), do: value
  defp find([_ | entries], key), do: find(entries, key)
  defp find([], _key), do: nil
end
