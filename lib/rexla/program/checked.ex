defmodule Rexla.Program.Checked do
  @moduledoc false
  # Writes a scope with checks. After an op comes a branch on each of its probes, which calls the host
  # to raise. Calls happen in order, so the first fault stops the run, even in a loop that it would
  # have made endless.

  alias Nx.Defn.Expr
  alias Nx.Tensor, as: T
  alias Rexla.Checks.{Flags, Probe, Scope}
  alias Rexla.{Callback, Graph, Layers, Tree, Value}

  @typedoc "That of `Rexla.Program`."
  @type state :: map()

  @doc "Writes what `roots` need, each node by `walk`."
  @spec write([Value.tensor()], state(), (Value.tensor(), state() -> {[Value.t()], state()})) ::
          state()
  def write(roots, state, walk) do
    scope = Scope.new(roots, state.known)

    {state, _kept} =
      Enum.reduce(scope.steps, {state, %{}}, fn
        {:write, node}, {state, kept} -> {elem(walk.(node, state), 1), kept}
        {:check, node}, {state, kept} -> check(node, state, kept, {scope, walk})
      end)

    state
  end

  @doc "The state for the default body of a block. Nx's own blocks are checked as one op."
  @spec enter(state(), struct()) :: state()
  def enter(state, %module{}),
    do:
      if(match?(["Nx", "Block" | _], Module.split(module)),
        do: %{state | checks: []},
        else: state
      )

  # `kept` has the flags of `used/4` that are written so far.
  defp check(node, %{checks: checks} = state, kept, {scope, walk} = context) do
    {op, args} = op(node)

    if Probe.concerns?(checks, op) do
      {flags, {graph, kept}} =
        if whole?(op, node),
          do: {nil, {state.graph, kept}},
          else: used(node, {state.graph, kept}, state, context)

      results = for value <- elem(walk.(node, state), 0), do: as_read(value, node, scope)
      site = %{op: op, args: values(args, state, walk), results: results, kept: flags}
      layer = Layers.of(state.layers, node)
      {Enum.reduce(Probe.all(checks, site), %{state | graph: graph}, &guard(&1, layer, &2)), kept}
    else
      {state, kept}
    end
  end

  defp op(%T{data: %Expr{op: :block, args: [block, args | _]}}),
    do: {block, Enum.take_while(args, &(not is_list(&1)))}

  defp op(%T{data: %Expr{op: :metadata, args: [%{data: select}, %{rexla_op: :invert}]}})
       when select.op == :select,
       do: {:invert, [List.last(select.args)]}

  defp op(%T{data: %Expr{op: op, args: args}}), do: {op, args}

  # Nx puts NaN in place of what a failed solve gives, which does not make that any less a fault.
  defp whole?(op, node),
    do: is_struct(op, Nx.Block.LinAlg.Solve) or match?({:tuple, _}, node.type)

  # A sum of narrow floats cannot overflow on its way into a mean.
  defp as_read(value, node, scope),
    do: (scope.divided[Tree.key(node)] && value.unrounded) || value

  defp values(%T{data: %Expr{op: :fun}}, _state, _walk), do: nil
  defp values(%T{} = node, state, walk), do: node |> walk.(state) |> elem(0) |> hd()
  defp values(list, state, walk) when is_list(list), do: Enum.map(list, &values(&1, state, walk))
  defp values(other, _state, _walk), do: other

  # Flags for the elements of the node that reach an output, or `nil` if all may.
  defp used(node, {_graph, kept} = acc, state, {scope, walk} = context) do
    key = Tree.key(node)

    case {kept, scope.uses} do
      {%{^key => flags}, _} ->
        {flags, acc}

      {_, %{^key => uses}} ->
        %{shape: shape} = values(node, state, walk)

        {each, {graph, kept}} =
          Enum.map_reduce(uses, acc, &through(&1, shape, &2, state, context))

        {flags, graph} = each |> Flags.either(shape) |> Graph.add(graph)
        {flags, {graph, Map.put(kept, key, flags)}}

      _ ->
        {nil, acc}
    end
  end

  defp through({user, role}, shape, acc, state, {_scope, walk} = context) do
    {flags, acc} = used(user, acc, state, context)

    case role do
      :reshaped ->
        {Value.reshape(flags, shape), acc}

      :same ->
        {Flags.unbroadcast(flags, shape), acc}

      {condition, side} ->
        truth = Value.truth(values(condition, state, walk))
        chosen = if side, do: truth, else: Flags.negation(truth)
        chosen = Flags.broadcast(chosen, values(user, state, walk).shape)
        {chosen |> Flags.only(flags) |> Flags.unbroadcast(shape), acc}
    end
  end

  defp guard(%{report: report} = probe, layer, %{callbacks: callbacks} = state) do
    {position, graph} = Graph.add(Probe.position(probe), state.graph)
    count = Value.constant(Tuple.product(report.shape), Value.spec(position))
    failed = Flags.test(:less, [position, count], {})
    args = [position | probe.shown]

    {parameters, idle} = Enum.map_reduce(args, %Graph{}, &Graph.parameter(Value.spec(&1), &2))
    {[], call} = Graph.control(idle, :host_call, parameters, [id: map_size(callbacks)], [])
    at = length(state.graphs)
    {[], graph} = Graph.control(graph, :cond, [failed | args], [then: at, else: at + 1], [])

    %{
      state
      | graph: graph,
        graphs: [Graph.finish(idle, []), Graph.finish(call, []) | state.graphs],
        callbacks:
          Map.put(callbacks, map_size(callbacks), Callback.check(%{report | layer: layer}))
    }
  end
end
