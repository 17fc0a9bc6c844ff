defmodule Rexla.Options do
  @moduledoc false
  # Checks the keys and values of Rexla's options.

  # The Jaro similarity from which a key counts as misspelt. Derived: one wrong letter in five gives
  # 0.867, and a key that only starts alike, as `:cache_dir` does, at most 0.852.
  @min_similarity 0.86

  # What other frameworks call the place where work runs.
  @client_synonyms [:device, :platform]

  @doc "Raises unless `opts` is a keyword list of `known` keys. `owner` is what was given it."
  @spec only!(term(), [atom()], String.t()) :: :ok
  def only!([], _known, _owner), do: :ok

  def only!([{key, _} = option | opts], known, owner) when is_atom(key) do
    if key in known, do: only!(opts, known, owner), else: unknown!(option, known, owner)
  end

  def only!(other, _known, owner),
    do: raise(ArgumentError, "#{owner} takes a keyword list of options, got: #{inspect(other)}")

  @doc "For a list that has other libraries' keys too: raises only at one that resembles a `known` one."
  @spec no_near_miss!({term(), term()}, [atom()], String.t()) :: :ok
  def no_near_miss!({key, _} = option, known, owner) do
    if is_atom(key) and key not in known and meant(option, known),
      do: unknown!(option, known, owner),
      else: :ok
  end

  @spec choice!(term(), atom(), [term()]) :: term()
  def choice!(value, name, choices) do
    if value in choices,
      do: value,
      else: refuse!(value, name, "one of " <> Enum.map_join(choices, ", ", &inspect/1))
  end

  @spec cache!(term()) :: boolean() | String.t()
  def cache!(cache) when is_boolean(cache) or is_binary(cache), do: cache
  def cache!(other), do: refuse!(other, :cache, "true, false or a path")

  @spec memory_budget!(term()) :: non_neg_integer() | nil
  def memory_budget!(bytes) when is_nil(bytes) or bytes in 0..0x7FFF_FFFF_FFFF_FFFF, do: bytes
  def memory_budget!(other), do: refuse!(other, :memory_budget, "a whole number of bytes")

  @spec refuse!(term(), atom(), String.t()) :: no_return()
  def refuse!(value, name, wanted) do
    raise ArgumentError, "expected #{inspect(name)} to be #{wanted}, got: #{inspect(value)}"
  end

  @spec unknown!({atom(), term()}, [atom()], String.t()) :: no_return()
  defp unknown!({key, value} = option, known, owner) do
    hint = if meant = meant(option, known), do: "Did you mean #{meant}: #{inspect(value)}? "

    raise ArgumentError,
          "unknown option #{inspect(key)} for #{owner}. #{hint}" <>
            "Its options are #{Enum.map_join(known, ", ", &inspect/1)}"
  end

  defp meant({:device, value}, _known) when is_integer(value), do: :device_id
  defp meant({key, _value}, _known) when key in @client_synonyms, do: :client

  defp meant({key, _value}, known) do
    similarity = &String.jaro_distance(String.downcase(Atom.to_string(key)), Atom.to_string(&1))
    nearest = Enum.max_by(known, similarity)
    if similarity.(nearest) >= @min_similarity, do: nearest
  end
end
