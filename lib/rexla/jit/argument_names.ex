defmodule Rexla.Jit.ArgumentNames do
  @moduledoc false
  # What the user calls each tensor of the flat list that Nx gives a compiled function, such as
  # `argument 2["ids"]`. Only errors need that, so it is kept as one binary, which is free to copy.

  alias Nx.Defn.Expr
  alias Rexla.Jit.Closure

  @opaque t :: binary()

  @doc "`key` and `vars` are what Nx gives a compiler."
  @spec new(term(), [term()]) :: t()
  def new(key, vars) do
    vars
    |> Enum.zip_with(positions(key, length(vars)), &paths(&1, [&2]))
    |> Enum.concat()
    |> :erlang.term_to_binary()
  end

  @doc "The names, by position in the flat list."
  @spec all(t()) :: %{non_neg_integer() => String.t()}
  def all(names) do
    Map.new(:erlang.binary_to_term(names), fn {at, reversed} ->
      [position | steps] = Enum.reverse(reversed)
      {at, "argument #{position}#{Enum.map_join(steps, &step/1)}"}
    end)
  end

  defp step({:field, name}), do: ".#{name}"
  defp step({:key, key}), do: "[#{inspect(key)}]"

  defp paths(%Nx.Tensor{data: %Expr{op: :parameter, args: [at]}}, path), do: [{at, path}]
  defp paths(%Nx.Tensor{}, _path), do: []
  defp paths(%_{} = struct, path), do: each(Map.to_list(struct), :field, path)
  defp paths(%{} = map, path), do: each(Map.to_list(map), :key, path)
  defp paths(tuple, path) when is_tuple(tuple), do: paths(Tuple.to_list(tuple), path)

  defp paths([_ | _] = list, path) do
    if List.improper?(list), do: [], else: each(Enum.with_index(list, &{&2, &1}), :key, path)
  end

  defp paths(_other, _path), do: []

  defp each(pairs, kind, path),
    do: Enum.flat_map(pairs, fn {key, value} -> paths(value, [{kind, key} | path]) end)

  # Nx leaves lists and functions out of `vars`. It wraps the function in closures of its own that
  # hold the whole list of arguments, with `nil` for each of the others.
  defp positions(key, count) do
    with [inner] <- held_by_nx(key),
         [all] <- Enum.filter(held_by_nx(inner), &is_list/1),
         positions when length(positions) == count <-
           for({nil, position} <- Enum.with_index(all, 1), do: position) do
      positions
    else
      _ -> 1..count//1
    end
  end

  defp held_by_nx(fun) do
    if is_function(fun) and Function.info(fun, :module) == {:module, Nx.Defn.Compiler},
      do: Closure.held(fun),
      else: []
  end
end
