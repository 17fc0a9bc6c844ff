defmodule Rexla.Jit.Closure do
  @moduledoc false
  # Tells functions apart, by all that they hold or by their code alone.
  #
  # A closure over a whole model has megabytes, and its digest takes tens of milliseconds. So large
  # ones are remembered twice: by the process, which knows its own copy at once by its address, and
  # in a table, which finds a copy in another process, such as a serving's task, without encoding it.

  alias Nx.Defn.Expr
  alias Rexla.Cache

  # Guessed.
  @large_bytes 16_384
  @remembered 4

  # How far a closure is searched for expressions, and how large those may be, in terms visited.
  # Guessed.
  @searched_terms 1024
  @max_expression_terms 16_384

  @doc """
  False if it holds a large expression, as the closures of `Nx.Defn.Graph.run` do. Hashing or
  copying a term visits a shared node once for each path to it, which can take exponential time,
  and cannot be interrupted.
  """
  @spec hashable?(term()) :: boolean()
  def hashable?(closure),
    do: remembered(closure) != nil or not large_expression?([closure], @searched_terms)

  @doc "Differs between closures that differ in anything."
  @spec digest(term()) :: binary()
  def digest(closure) do
    with nil <- remembered(closure),
         {:large, digest} <- Cache.get(:rexla_closures, closure) || hash(closure) do
      known = [{closure, digest} | Process.get(__MODULE__, [])]
      Process.put(__MODULE__, Enum.take(known, @remembered))
      digest
    end
  end

  @doc "A hash of the code of a function and of all those that it holds, and of none of its data."
  @spec code(term()) :: non_neg_integer()
  def code(closure), do: code(closure, 0)

  @doc "What a function holds. One that IEx or a notebook evaluated holds its variables by name."
  @spec held(function()) :: [term()]
  def held(fun), do: fun |> parts() |> elem(1)

  defp remembered(closure), do: find(Process.get(__MODULE__, []), closure)

  defp find([{closure, digest} | _], closure), do: digest
  defp find([_ | known], closure), do: find(known, closure)
  defp find([], _closure), do: nil

  defp large_expression?(terms, budget) when terms == [] or budget == 0, do: false

  defp large_expression?([%Expr{} = expression | rest], budget),
    do: exceeds?([expression], @max_expression_terms) or large_expression?(rest, budget - 1)

  defp large_expression?([term | rest], budget),
    do: large_expression?(expand(term, rest), budget - 1)

  defp exceeds?([], _budget), do: false
  defp exceeds?(_terms, 0), do: true
  defp exceeds?([term | rest], budget), do: exceeds?(expand(term, rest), budget - 1)

  # Puts the parts of a term on a stack of terms to visit.
  defp expand(%Nx.Tensor{data: data}, stack), do: [data | stack]
  defp expand(%Expr{args: args}, stack), do: [args | stack]
  defp expand([head | tail], stack), do: [head, tail | stack]
  defp expand(tuple, stack) when is_tuple(tuple), do: [Tuple.to_list(tuple) | stack]
  defp expand(map, stack) when is_map(map), do: [Map.values(map) | stack]
  defp expand(fun, stack) when is_function(fun), do: [elem(Function.info(fun, :env), 1) | stack]
  defp expand(_leaf, stack), do: stack

  defp hash(closure) do
    encoded = :erlang.term_to_iovec(closure)
    digest = :erlang.md5(encoded)

    if IO.iodata_length(encoded) < @large_bytes,
      do: digest,
      else: Cache.fetch(:rexla_closures, closure, fn -> {:large, digest} end)
  end

  # A sum, because the order of a large map depends on its keys, which are data.
  defp code(fun, sum) when is_function(fun) do
    {code, held} = parts(fun)
    code(held, sum + :erlang.phash2(code))
  end

  defp code([head | tail], sum), do: code(tail, code(head, sum))
  defp code(tuple, sum) when is_tuple(tuple), do: code(Tuple.to_list(tuple), sum)
  defp code(map, sum) when is_map(map), do: code(Map.values(map), sum)
  defp code(_data, sum), do: sum

  defp parts(fun) do
    case {Function.info(fun, :module), Function.info(fun, :env)} do
      # All evaluated functions have the interpreter's code, and hold their own clauses.
      {{_, :erl_eval}, {_, [state]}} when tuple_size(state) >= 6 and is_map(elem(state, 1)) ->
        {elem(state, 5), Map.values(elem(state, 1))}

      {module, {_, env}} ->
        {{module, Function.info(fun, :name)}, env}
    end
  end
end
