defmodule Rexla.Options do
  @moduledoc false
  # Checks the values of Rexla's options. Keys are never checked: callers such as Bumblebee pass
  # options of their own through the same list.

  @spec choice!(term(), atom(), [term()]) :: term()
  def choice!(value, name, choices) do
    if value in choices,
      do: value,
      else: refuse!(value, name, "one of " <> Enum.map_join(choices, ", ", &inspect/1))
  end

  @spec cache!(term()) :: boolean() | String.t()
  def cache!(cache) when is_boolean(cache) or is_binary(cache), do: cache
  def cache!(other), do: refuse!(other, :cache, "true, false or a path")

  @spec refuse!(term(), atom(), String.t()) :: no_return()
  def refuse!(value, name, wanted) do
    raise ArgumentError, "expected #{inspect(name)} to be #{wanted}, got: #{inspect(value)}"
  end
end
