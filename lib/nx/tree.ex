defmodule Rexla.Tree do
  @moduledoc false
  # Questions about an `Nx.Defn.Expr` as a whole. Each visits a shared node once.

  alias Nx.Defn.{Composite, Expr, Tree}
  alias Nx.Tensor, as: T

  @typep tensor :: Rexla.Value.tensor()

  @doc "A node's identity within its scope. Parameters are known by their position."
  @spec key(tensor()) :: term()
  def key(%T{data: %Expr{op: :parameter, args: [position]}}), do: {:parameter, position}
  def key(%T{data: %Expr{id: id}}), do: id

  @doc "The leaves of a container, in the order in which `Composite.traverse/3` fills it."
  @spec leaves(term()) :: [term()]
  def leaves(container) do
    {_, leaves} = Composite.traverse(container, [], &{&1, [&1 | &2]})
    Enum.reverse(leaves)
  end

  @doc """
  The nodes that `roots` need, each before its operands. `:all` goes into the bodies of loops and
  blocks, and `:scope` does not. The operands of a node for which `stop?` holds are not followed.
  """
  @spec nodes([tensor()], :all | :scope, (tensor() -> boolean())) :: [tensor()]
  def nodes(roots, mode, stop? \\ fn _ -> false end) do
    roots |> Enum.reduce({[], %{}}, &visit(&1, &2, mode, stop?)) |> elem(0)
  end

  @doc """
  For each node of a scope, the number of `cond` branches around the place where it is computed.

  That place is the innermost branch that holds all its uses, where a later clause counts as inside
  the `else` of those before it. So nothing is computed twice. `Nx.Defn.Tree.scope_ids/2` instead
  leaves a node that both branches use inside each, which doubles the graph for every `if` in a row.
  """
  @spec depths([tensor()]) :: %{term() => non_neg_integer()}
  def depths(roots) do
    roots
    |> nodes(:scope)
    |> Enum.reduce(Map.new(roots, &{key(&1), []}), fn node, places ->
      for {operand, place} <- uses(node, places[key(node)]), reduce: places do
        places -> Map.update(places, key(operand), place, &enclosing(&1, place))
      end
    end)
    |> Map.new(fn {key, place} -> {key, length(place)} end)
  end

  defp visit(node, {order, seen} = acc, mode, stop?) do
    if is_map_key(seen, key(node)) do
      acc
    else
      operands = if stop?.(node), do: [], else: operands(node, mode)
      acc = {order, Map.put(seen, key(node), true)}
      {order, seen} = Enum.reduce(operands, acc, &visit(&1, &2, mode, stop?))
      {[node | order], seen}
    end
  end

  defp operands(node, mode) do
    {_, operands} = Tree.apply_args(node, mode, [], &{&1, [&1 | &2]})

    # A function's parameters are not those of the scope around it.
    for %T{data: %Expr{op: op}} = operand <- Enum.reverse(operands),
        op != :fun or mode == :all,
        do: operand
  end

  # A place is the list of branches around it, outermost first.
  defp uses(%T{data: %Expr{op: :cond, id: id, args: [clauses, last]}}, place) do
    {uses, place} =
      Enum.flat_map_reduce(clauses, place, fn {condition, body}, place ->
        inside = for leaf <- leaves(body), do: {leaf, place ++ [{id, :then}]}
        {[{condition, place} | inside], place ++ [{id, :else}]}
      end)

    uses ++ for(leaf <- leaves(last), do: {leaf, place})
  end

  defp uses(node, place), do: for(operand <- operands(node, :scope), do: {operand, place})

  defp enclosing([branch | left], [branch | right]), do: [branch | enclosing(left, right)]
  defp enclosing(_, _), do: []
end
