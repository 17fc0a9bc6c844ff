defmodule Rexla.Program.Checked do
  @moduledoc false
  # Writes a scope with checks. After an op comes a branch on each of its probes, which calls the host
  # to raise. Calls happen in order, so the first fault stops the run, even in a loop that it would
  # have made endless.

  alias Nx.Defn.Expr
  alias Nx.Tensor, as: T
  alias Rexla.{Callback, Graph, Layers, Tree, Value}
  alias Rexla.Checks.{Flags, Probe, Scope}
  alias Rexla.Program.Masks

  @typedoc "That of `Rexla.Program`."
  @type state :: map()

  @doc """
  Writes what `roots` need, each node by `walk`. `masks` has, for the first roots, the key under which
  `state` knows which of their elements are used, or `nil`.
  """
  @spec write([Value.tensor()], [term()], state(), walk) :: state()
        when walk: (Value.tensor(), state() -> {[Value.t()], state()})
  def write(roots, masks, state, walk) do
    scope = Scope.new(roots, masks, state.known)

    {state, _masks} =
      Enum.reduce(scope.steps, {state, Masks.new(scope, walk)}, fn
        {:write, %{data: %{op: :cond}} = node}, acc -> branch(node, acc, walk)
        {:write, node}, {state, masks} -> {elem(walk.(node, state), 1), masks}
        {:check, node}, acc -> check(node, acc, scope, walk)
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

  # Nx writes an `if` on a vectorized predicate as a select between the results of two branches. So the
  # masks of a branch's results go into it, the way that captured tensors do.
  defp branch(node, acc, walk) do
    {each, {outer, masks}} = Masks.of_results(node, acc)
    keys = Enum.with_index(each, &(&1 && {:mask, node.data.id, &2}))
    known = for {key, mask} <- Enum.zip(keys, each), key, into: %{}, do: {key, [mask]}
    inner = %{outer | masks: keys, captured: Map.keys(known) ++ outer.captured}
    {_, state} = walk.(node, %{inner | known: Map.merge(outer.known, known)})
    {%{state | masks: outer.masks, captured: outer.captured}, masks}
  end

  defp check(node, {%{checks: checks}, _masks} = acc, scope, walk) do
    {op, args} = op(node)

    op =
      if is_map_key(elem(acc, 0).known, {:custom_call, node.data.id}), do: :custom_call, else: op

    if Probe.concerns?(checks, op) do
      {kept, {state, masks}} = if whole?(op, node), do: {nil, acc}, else: Masks.of(node, acc)
      results = for value <- elem(walk.(node, state), 0), do: as_read(value, node, scope)

      site = %{
        op: op,
        args: values(args, state, walk),
        results: results,
        kept: unmasked(kept, node, state)
      }

      layer = Layers.of(state.layers, node)
      {Enum.reduce(Probe.all(checks, site), state, &guard(&1, layer, &2)), masks}
    else
      acc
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

  # `Nx.logsumexp/2` of a row that is all `-Inf` takes the `log` of 0, and only passes the mask on.
  defp unmasked(kept, %T{data: %Expr{op: :log, args: [sum]}} = node, state) do
    with %Expr{op: :sum, args: [%{data: %Expr{op: :exp, args: [x]}}, opts]} <- sum.data,
         [%Value{shape: shape} = x] <- state.known[Tree.key(x)] do
      finite = Flags.negation(Flags.test(:is_infinity, [x], shape))
      finite |> Flags.any(opts[:axes], elem(Value.spec(node), 1)) |> Flags.only(kept)
    else
      _ -> kept
    end
  end

  defp unmasked(kept, _node, _state), do: kept

  # A sum of narrow floats cannot overflow on its way into a mean.
  defp as_read(value, node, scope),
    do: (scope.divided[Tree.key(node)] && value.unrounded) || value

  defp values(%T{data: %Expr{op: :fun}}, _state, _walk), do: nil
  defp values(%T{} = node, state, walk), do: node |> walk.(state) |> elem(0) |> hd()
  defp values(list, state, walk) when is_list(list), do: Enum.map(list, &values(&1, state, walk))
  defp values(other, _state, _walk), do: other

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
