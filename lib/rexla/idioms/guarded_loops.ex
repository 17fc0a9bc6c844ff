defmodule Rexla.Idioms.GuardedLoops do
  @moduledoc false
  # Keeps a loop inside the branch that guards it.
  #
  # The gradient of a `cond` is a second `cond` with the same tests, whose branches share nodes with
  # the first. What two branches share is computed ahead of both, but a loop may never end where its
  # branch is not taken. So the later branch gets a copy of the loop, without its hooks.

  alias Nx.Defn.Expr
  alias Nx.Tensor, as: T
  alias Rexla.Idioms.LoopGradient.Effects
  alias Rexla.Tree

  @spec rewrite([Rexla.Value.tensor()]) :: [Rexla.Value.tensor()]
  def rewrite(roots) do
    nodes = Tree.nodes(roots, :all)

    twins =
      for(%T{data: %Expr{op: :cond}} = node <- Enum.reverse(nodes), do: node)
      |> Enum.group_by(fn node -> for {test, _} <- hd(node.data.args), do: test.data.id end)
      |> Map.values()
      |> Enum.reject(&match?([_], &1))

    always = if twins != [], do: Enum.reduce(nodes, ids(roots), &unconditional/2)

    case Map.new(Enum.flat_map(twins, &shared_loops(&1, always))) do
      shared when shared == %{} -> roots
      shared -> roots |> Tree.rewrite(:all, &unshare(&2, shared[&1.data.id], &3)) |> elem(0)
    end
  end

  # Adds the operands that are computed whenever the node's scope is.
  defp unconditional(%T{data: %Expr{op: op, id: id, args: args}} = node, always) do
    inner = if op == :while, do: Tree.leaves(List.to_tuple(Enum.drop(args, 2))), else: []

    operands =
      cond do
        id not in always -> []
        op == :cond -> [args |> hd() |> hd() |> elem(0)]
        true -> Tree.operands(node, :all)
      end

    MapSet.union(always, ids(inner ++ operands))
  end

  # For each `cond` that has any: by branch, the loops that an earlier one has in the same branch, and
  # the nodes from outside.
  defp shared_loops(conds, always) do
    {found, _seen} =
      Enum.map_reduce(conds, MapSet.new(), fn node, seen ->
        {by_branch, seen} =
          Enum.map_reduce(Enum.with_index(branches(node)), seen, &survey(&1, &2, always))

        {{node.data.id, by_branch}, seen}
      end)

    Enum.reject(found, fn {_, by_branch} -> Enum.all?(by_branch, &match?({[], _}, &1)) end)
  end

  defp survey({branch, index}, seen, always) do
    outside? = &(&1.data.id in always)

    {outside, inside} =
      branch |> Tree.leaves() |> Tree.nodes(:scope, outside?) |> Enum.split_with(outside?)

    loops = for %T{data: %Expr{op: :while, id: id}} <- inside, do: {index, id}
    shared = for {_, id} = loop <- loops, loop in seen, do: id
    {{shared, ids(outside)}, Enum.into(loops, seen)}
  end

  defp unshare(node, nil, _done), do: node

  defp unshare(%T{data: %Expr{args: [clauses, _]}} = node, by_branch, done) do
    [last | others] = Enum.zip_with(branches(node), by_branch, &copy_loops(&1, &2, done))
    Nx.Defn.Tree.put_args(node, [Enum.zip_with(clauses, others, &{elem(&1, 0), &2}), last])
  end

  defp copy_loops(branch, {loops, outside}, done) do
    loops = ids(Enum.map(loops, &done[&1]))
    outside = Map.new(outside, &{done[&1].data.id, done[&1]})
    copy = fn old, new, _ -> if old.data.id in loops, do: copy(new), else: new end
    branch |> Tree.leaves() |> Tree.rewrite(:scope, outside, copy) |> elem(0) |> shaped_as(branch)
  end

  defp copy(%T{data: %Expr{args: [initial, parameters, condition, body]}} = loop) do
    roots = [condition | Tree.leaves(body)]
    [condition | leaves] = Effects.without(roots, Effects.hooks(roots))
    Nx.Defn.Tree.put_args(loop, [initial, parameters, condition, shaped_as(leaves, body)])
  end

  defp shaped_as(leaves, like),
    do: if(is_tuple(like), do: List.to_tuple(leaves), else: hd(leaves))

  defp branches(%T{data: %Expr{args: [clauses, last]}}),
    do: [last | Enum.map(clauses, &elem(&1, 1))]

  defp ids(nodes), do: MapSet.new(nodes, & &1.data.id)
end
