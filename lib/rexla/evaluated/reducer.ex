defmodule Rexla.Evaluated.Reducer do
  @moduledoc false
  # The function that `Nx.Defn.Evaluator` gives to a reduction refuses expressions, so it could only be
  # called for each element. Its closure holds the expression, whose nodes have their operands in a
  # cache. If those are all elementwise, they make a function that can be traced.

  alias Nx.Defn.{Evaluator, Expr}
  alias Nx.Tensor, as: T

  @elementwise Rexla.Lowering.Elementwise.ops()

  @doc "`fun` itself if it is not the evaluator's, or has any other form."
  @spec traceable(function()) :: function()
  def traceable(fun) do
    with {:module, Evaluator} <- Function.info(fun, :module),
         {:env, env} = Function.info(fun, :env),
         [root] <- for(%T{data: %Expr{}} = root <- env, do: root),
         [cache] <- for([%{} = cache] <- env, do: cache) do
      {_, {steps, _}} = step(root, {[], %{}}, cache)
      # The steps have no ids, so that the next call has the same closure and compiles nothing.
      &replay(steps, {&1, &2})
    else
      _ -> fun
    end
  catch
    :unknown -> fun
  end

  # Adds a node after its operands, and gives its position.
  defp step(%T{data: %Expr{id: id}}, {_, known} = acc, _cache) when is_map_key(known, id),
    do: {known[id], acc}

  defp step(%T{data: %Expr{id: id, op: op}} = node, acc, cache) do
    {args, {steps, known}} =
      case {op, cache[id]} do
        {:constant, _} ->
          {node.data.args, acc}

        {:parameter, {:args, _, [position]}} ->
          {[position], acc}

        {_, {:args, _, args}} when op in @elementwise ->
          Enum.map_reduce(args, acc, &step(&1, &2, cache))

        _ ->
          throw(:unknown)
      end

    position = map_size(known)
    {position, {[{op, Nx.to_template(node), args} | steps], Map.put(known, id, position)}}
  end

  defp step(_other, _acc, _cache), do: throw(:unknown)

  defp replay(steps, parameters) do
    nodes =
      List.foldr(steps, %{}, fn step, nodes ->
        Map.put(nodes, map_size(nodes), write(step, nodes, parameters))
      end)

    nodes[length(steps) - 1]
  end

  defp write({:parameter, _out, [position]}, _nodes, parameters), do: elem(parameters, position)
  defp write({:constant, out, [number]}, _nodes, _parameters), do: Expr.constant(out, number, [])
  defp write({op, out, args}, nodes, _), do: apply(Expr, op, [out | Enum.map(args, &nodes[&1])])
end
