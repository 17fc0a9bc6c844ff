defmodule Rexla.Idioms.LoopGradient.Pullback do
  @moduledoc false
  # The vector-Jacobian product of an expression in one scope.
  #
  # Nx supplies the rule of each op. Its rules for `while` and `cond` are not used: the second counts
  # twice what also reaches a branch's inputs from outside it. So Nx is shown a copy in which each of
  # those has a `custom_grad`, and the result is then made to refer to the original again.

  alias Nx.Defn.Expr
  alias Nx.Tensor, as: T
  alias Rexla.Idioms.LoopGradient.{Loop, Slices}
  alias Rexla.Tree

  @typep tensor :: Rexla.Value.tensor()

  @typedoc "Gives the cotangents of a loop's initial state from that state and the final cotangents."
  @type loop_rule :: (Loop.t(), [tensor()], [tensor()] -> [tensor()])

  @comparisons ~w(equal not_equal less less_equal greater greater_equal)a

  @doc "The cotangents of `inputs`, which are distinct nodes, given those of `outputs`."
  @spec of([tensor()], [tensor()], [tensor()], loop_rule()) :: [tensor()]
  def of(outputs, inputs, cotangents, loop_rule) do
    [outputs, inputs, cotangents] =
      for nodes <- [outputs, inputs, cotangents], do: Enum.map(nodes, &Tree.bare/1)

    {{_, copies}, results} =
      Nx.Defn.value_and_grad(
        List.to_tuple(inputs),
        &copy(outputs, inputs, Tuple.to_list(&1), loop_rule),
        fn {outputs, _} ->
          Nx.Defn.Kernel.custom_grad(Expr.tensor(0.0), outputs, fn _ -> cotangents end)
        end
      )

    originals = Map.merge(Loop.bind(cotangents, cotangents), copies)
    results |> Tuple.to_list() |> Tree.substitute(originals) |> Enum.map(&Tree.bare/1)
  end

  @doc """
  The positions of a loop's state that a gradient reaches from those in `positions`, over any number of
  iterations.
  """
  @spec active(Loop.t(), [non_neg_integer()]) :: [non_neg_integer()]
  def active(loop, positions) do
    body = List.to_tuple(loop.body)
    parameters = Map.new(Enum.with_index(Loop.id(loop)))
    positions |> active(body, parameters, %{}) |> Enum.uniq()
  end

  defp active([], _body, _parameters, _seen), do: []

  defp active(positions, body, parameters, seen) do
    {nodes, seen} =
      Enum.reduce(positions, {[], seen}, fn at, acc -> reach(elem(body, at), acc, &flat?/1) end)

    reached = for node <- nodes, at = parameters[node.data.id], do: at
    positions ++ active(reached, body, parameters, seen)
  end

  defp flat?(%T{data: %Expr{op: op, args: args}}),
    do: op in @comparisons or (op == :metadata and match?([_, %{stop_grad: true}], args))

  # Returns the copy's outputs, and for the id of each node in it the node that it stands for.
  defp copy(outputs, inputs, marked, loop_rule) do
    inputs_by_id = Loop.bind(inputs, inputs)
    nodes = reach(outputs, &is_map_key(inputs_by_id, &1.data.id))
    depths = if Enum.any?(nodes, &(&1.data.op == :cond)), do: Tree.depths(outputs)
    scope = %{inputs: inputs_by_id, depths: depths, loop_rule: loop_rule}

    {outputs, copies} =
      Tree.rewrite(outputs, :scope, Loop.bind(inputs, marked), &with_rule(&1, &2, &3, scope))

    {outputs, Map.new(inputs ++ nodes, &{copies[&1.data.id].data.id, &1})}
  end

  defp with_rule(%T{data: %Expr{op: :while}} = node, _copy, copies, scope) do
    initial = Loop.initial(node)
    custom_grad(node, initial, copies, &scope.loop_rule.(Loop.new(node), initial, &1))
  end

  defp with_rule(%T{data: %Expr{op: :cond, args: [clauses, last]}} = node, _copy, copies, scope) do
    {tests, branches} = Enum.unzip(clauses)
    branches = Enum.map([last | branches], &Tree.leaves/1)
    inputs = free_variables(List.flatten(branches), scope.depths[node.data.id], scope)

    custom_grad(node, inputs, copies, fn cotangents ->
      branches = Enum.map(branches, &branch(&1, inputs, cotangents, scope.loop_rule))
      tests |> Enum.map(&Tree.bare/1) |> Slices.branch(branches)
    end)
  end

  defp with_rule(_node, copy, _copies, _scope), do: copy

  defp custom_grad(node, inputs, copies, rule) do
    inputs = Enum.map(inputs, &Tree.bare(%{&1 | data: copies[&1.data.id].data}))
    metadata = %{custom_grad: {inputs, &rule.(Tree.leaves(&1))}}
    Tree.metadata_like(node, node, metadata)
  end

  # What branches take from around a `cond` at this depth.
  defp free_variables(results, depth, scope) do
    outside? = fn %T{data: data} ->
      home = if data.op == :elem, do: hd(data.args).data.id, else: data.id
      data.op == :parameter or is_map_key(scope.inputs, data.id) or scope.depths[home] <= depth
    end

    for node <- reach(results, outside?),
        outside?.(node) and node.data.op != :constant and not match?({:tuple, _}, node.type),
        do: node
  end

  # The gradient's branch gets nodes of its own. One that it shared with the forward branch would be
  # computed ahead of both, even where that branch is not taken and a loop in it would never end.
  defp branch(results, inputs, cotangents, loop_rule) do
    {results, _} =
      Tree.rewrite(results, :scope, Loop.bind(inputs, inputs), fn _, node, _ ->
        if node.data.op in [:constant, :parameter],
          do: node,
          else: Nx.Defn.Tree.put_args(node, node.data.args)
      end)

    cotangents = Enum.zip_with(cotangents, results, &Nx.broadcast(&1, Tree.bare(&2).shape))
    of(results, inputs, cotangents, loop_rule)
  end

  # The nodes that a gradient can flow through, down to those for which `stop?` holds.
  defp reach(roots, stop?), do: roots |> Enum.reduce({[], %{}}, &reach(&1, &2, stop?)) |> elem(0)

  defp reach(%T{data: %Expr{id: id, op: op}}, {_, seen} = acc, _stop?)
       when is_map_key(seen, id) or op == :fun,
       do: acc

  defp reach(node, {nodes, seen}, stop?) do
    acc = {[node | nodes], Map.put(seen, node.data.id, true)}
    if stop?.(node), do: acc, else: Enum.reduce(operands(node), acc, &reach(&1, &2, stop?))
  end

  defp operands(%T{data: %Expr{op: :metadata, args: [_, %{custom_grad: {inputs, _}}]}} = node),
    do: Enum.map(inputs, &Expr.tensor/1) ++ Tree.operands(node, :scope)

  defp operands(node), do: Tree.operands(node, :scope)
end
