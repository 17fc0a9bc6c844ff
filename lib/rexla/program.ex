defmodule Rexla.Program do
  @moduledoc false
  # Writes an `Nx.Defn.Expr` as flat graphs, visiting each node once.
  #
  # Loop bodies and branches become closed graphs, which get what they use from outside as
  # arguments. A block with no native form and no custom call is written in line from its default body.
  # A node's result is always a list of values, since Nx's tuples are flat.

  import Rexla.Compat, only: [is_hook: 1]
  alias Nx.Defn.Expr
  alias Nx.Tensor, as: T
  alias Rexla.{Backend, Callback, Compat, Executable, Graph, Lowering}
  alias Rexla.CustomCall.{Check, Source, Statement}
  alias Rexla.{Idioms, Layers, Placement, Tree, Value}
  alias Rexla.Program.{Checked, Clauses}

  # A longer `cond` is not written as one branch inside another. Guessed.
  @max_nested_clauses 4

  # Derived: the native limit is 64, and the branches that cannot be selects need some of that.
  @max_branch_nesting 48

  @enforce_keys [:graphs, :inputs, :callbacks, :layers, :memory_budget, :sources]
  defstruct @enforce_keys

  @typedoc "An input is the position of one of the function's arguments, or a captured tensor."
  @type t :: %__MODULE__{
          graphs: [Executable.graph()] | (partition :: reference()),
          inputs: [non_neg_integer() | Value.tensor()],
          callbacks: %{non_neg_integer() => Callback.t()},
          layers: binary() | nil,
          memory_budget: non_neg_integer() | nil,
          sources: [Source.t()]
        }

  @doc """
  `opts` has the `:client`, the `:precision`, the names of the `:hooks` that the caller gives a
  callback, the `:checks`, the `:memory_budget`, and whether arguments come by `:lazy_transfers`. The
  traced `:arguments` name layers. With `custom_calls: :skip` every block runs its default body.
  """
  @spec new(term(), keyword()) :: t()
  def new(container, opts) do
    roots = container |> leaves() |> Idioms.rewrite()
    nodes = Tree.nodes(roots, :all)
    captured = Enum.filter(nodes, &match?(%{op: :tensor, args: [%{data: %Backend{}}]}, &1.data))
    {values, graph} = Enum.map_reduce(captured, %Graph{}, &Graph.parameter(Value.spec(&1), &2))

    state = %{
      # Of the whole program:
      opts: opts,
      graphs: [],
      inputs: captured |> Enum.map(&hd(&1.data.args)) |> Enum.reverse(),
      callbacks: %{},
      sources: [],
      captured: Enum.map(captured, &Tree.key/1),
      layers: Layers.new(nodes, opts[:arguments] || []),
      hooks?: Enum.any?(nodes, &calls_hook?(&1.data, opts)),
      # Of the graph or scope that is being written:
      checks: opts[:checks] || [],
      masks: [],
      graph: graph,
      known: Map.new(Enum.zip_with(captured, values, &{Tree.key(&1), [&2]})),
      depths: {:of, roots},
      depth: 0,
      nesting: 0
    }

    {outputs, state} = walk_scope(roots, state)

    %__MODULE__{
      graphs: Enum.reverse([Graph.finish(state.graph, outputs) | state.graphs]),
      inputs: Enum.reverse(state.inputs),
      callbacks: state.callbacks,
      layers: Layers.pack(state.layers),
      memory_budget: opts[:memory_budget],
      sources: Enum.uniq(state.sources)
    }
  end

  defp leaves(container), do: container |> Tree.leaves() |> Enum.map(&Expr.tensor/1)
  defp walk_all(nodes, state), do: Enum.flat_map_reduce(nodes, state, &walk/2)

  # As `walk_all/2`, for the results of a scope or what a branch needs of one.
  defp walk_scope(roots, masks \\ [], state)
  defp walk_scope(roots, _masks, %{checks: []} = state), do: walk_all(roots, state)

  defp walk_scope(roots, masks, state),
    do: walk_all(roots, Checked.write(roots, masks, state, &walk/2))

  defp walk_one(node, state) do
    {[value], state} = walk(node, state)
    {value, state}
  end

  # A constant is written where it is used, so it never crosses into a graph as an argument.
  defp walk(%T{data: %Expr{op: :constant, args: [number]}} = node, state),
    do: {[Value.constant(number, Value.spec(node))], state}

  defp walk(%T{data: %Expr{op: op, args: args}} = node, state) do
    key = Tree.key(node)

    case state.known do
      %{^key => values} ->
        {values, state}

      %{} ->
        {values, state} = write(op, args, node, state)
        graph = %{state.graph | origin: Layers.number(state.layers, node)}
        {values, graph} = Enum.map_reduce(values, graph, &Graph.add/2)

        {values,
         %{state | graph: %{graph | origin: nil}, known: Map.put(state.known, key, values)}}
    end
  end

  # Inner scopes know their parameters from the start. The function's own are added on first use,
  # so that an argument which is not used is never evaluated or copied. A lazy one is asked for at
  # that point of the run, and so is on the device only from its first use to its last.
  defp write(:parameter, [position], node, state) do
    {_, shape} = spec = Value.spec(node)

    if state.opts[:lazy_transfers] && shape != {},
      do: host_call(state, {}, Callback.argument(position), [spec]),
      else: {[Value.new(:parameter, [], spec)], update_in(state.inputs, &[position | &1])}
  end

  defp write(:tensor, [tensor], node, state),
    do: {[Value.constant(Placement.source(tensor), Value.spec(node))], state}

  defp write(:metadata, [inner, _metadata], _node, state), do: walk_all(leaves(inner), state)

  # Nx nests a `cond` with vectorized predicates once for each clause, however it was written.
  defp write(:cond, [clauses, last], node, state) do
    if state.nesting >= @max_branch_nesting and pure?(node, state) do
      # Checks would find fault with the sides that are not taken.
      {values, inner} = select(clauses, last, %{state | checks: []})
      {values, %{inner | checks: state.checks}}
    else
      branch(clauses, last, state)
    end
  end

  defp write(:elem, [tuple, position], _node, state) do
    {values, state} = walk(tuple, state)
    {[Enum.at(values, position)], state}
  end

  defp write(:block, [block, args, body, _fun], node, state) do
    args = Enum.take_while(args, &(not is_list(&1)))
    mode = state.opts[:custom_calls]
    custom = if mode != :skip, do: Statement.new(block, body, args, state.opts[:client])
    {args, state} = walk_all(args, state)
    roots = leaves(body)

    case {custom, mode} do
      {nil, _} ->
        default_body(block, args, roots, state)

      {_, {:check, check}} ->
        {expected, state} = default_body(block, args, roots, state)
        {expected, check_custom_call(custom, args, expected, check, state)}

      _ ->
        {values, state} = custom_call(custom, args, {custom.attributes, custom.results}, state)
        # Checks take it as one op.
        state = put_in(state.known[{:custom_call, node.data.id}], [])
        {Enum.take(values, length(roots)), update_in(state.sources, &[custom.source | &1])}
    end
  end

  defp write(:while, [initial, _parameters, condition, body], _node, state) do
    {initial, state} = walk_all(leaves(initial), state)
    bindings = bindings(initial, state)
    body = leaves(body)

    {test, _, state} =
      subgraph(state, bindings, {:of, [condition]}, 0, fn inner ->
        {[flag], inner} = walk_scope([condition], inner)
        {[Value.truth(flag)], inner}
      end)

    {body, specs, state} =
      subgraph(state, bindings, {:of, body}, 0, fn inner ->
        {next, inner} = walk_scope(body, inner)
        {next ++ values(captured(inner)), inner}
      end)

    {results, state} = control(state, :while, values(bindings), [test: test, body: body], specs)
    {Enum.take(results, length(initial)), state}
  end

  defp write(:runtime_call, [data, fun, template, opts], _node, state) do
    specs = template |> Tree.leaves() |> Enum.map(&Value.spec/1)
    host_call(state, data, Callback.runtime_call(data, fun, opts, template), specs)
  end

  defp write(op, _args, node, state) when is_hook(op) do
    {effects, value, hooks} = Compat.hook_steps(node.data)
    {_, state} = walk_all(leaves(effects), state)
    {values, state} = walk_all(leaves(value), state)
    {values, Enum.reduce(hooks, state, &hook/2)}
  end

  defp write(op, _args, node, state) do
    {args, state} = Nx.Defn.Tree.apply_args(node, state, &operand/2)
    {[Lowering.lower(op, args, Value.spec(node), state.opts)], state}
  end

  defp operand(%T{data: %Expr{op: :fun}} = fun, state) do
    if operator = Lowering.General.operator(fun), do: {operator, state}, else: reducer(fun, state)
  end

  defp operand(node, state), do: walk_one(node, state)

  # The function of a reduction is a graph, which is given the captured tensors too.
  defp reducer(%T{data: %Expr{args: [parameters, body, _]}, type: type}, state) do
    parameters = Enum.map(parameters, &Value.new(:parameter, [], Value.spec(&1)))

    {function, _, state} =
      subgraph(state, bindings(parameters, state), {:of, [body]}, 0, fn inner ->
        {result, inner} = walk_one(body, %{inner | checks: []})
        {[Value.convert(result, type)], inner}
      end)

    {{function, values(captured(state))}, state}
  end

  ## Blocks

  defp default_body(block, args, roots, outer) do
    if Lowering.Block.native?(block) do
      {Lowering.Block.lower(block, args, Enum.map(roots, &Value.spec/1)), outer}
    else
      known = Map.new(bindings(args, outer))
      inner = %{outer | known: known, depths: {:of, roots}, depth: 0}
      {values, inner} = walk_scope(roots, Checked.enter(inner, block))
      {values, Map.merge(inner, Map.take(outer, [:checks, :known, :depths, :depth]))}
    end
  end

  defp custom_call(custom, args, {attributes, specs}, state),
    do: control(state, :custom_call, Statement.operands(custom, args), attributes, specs)

  defp check_custom_call(custom, args, expected, check, state) do
    {found, state} =
      Enum.flat_map_reduce(Check.runs(custom), state, &custom_call(custom, args, &1, &2))

    state |> call_back(found ++ expected, Check.callback(custom, check), []) |> elem(1)
  end

  ## Control flow

  defp branch([], last, state), do: walk_scope(leaves(last), state.masks, state)

  # Most scopes have no branch, so the depths are only worked out at the first.
  defp branch(clauses, last, %{depths: {:of, roots}} = state),
    do: branch(clauses, last, %{state | depths: Tree.depths(roots)})

  defp branch(clauses, last, state) when length(clauses) > @max_nested_clauses do
    {predicates, bodies} = Enum.unzip(clauses)
    bodies = Enum.map(bodies ++ [last], &leaves/1)
    {before, tests, bodies} = Clauses.divide(predicates, bodies, state.depths, state.depth)
    {_, state} = walk_scope(before, state)
    none = Clauses.position(length(tests))

    {chosen, state} =
      for {test, at} <- Enum.with_index(tests), reduce: {none, state} do
        {chosen, state} ->
          {flag, state} = run_test(test, Clauses.below(chosen, length(tests)), state)
          {chosen, graph} = chosen |> Clauses.first(flag, at, none) |> Graph.add(state.graph)
          {chosen, %{state | graph: graph}}
      end

    search(bodies, 0, put_in(state.known[:chosen], [chosen]))
  end

  defp branch([{condition, body} | clauses], last, %{depths: depths, depth: depth} = state) do
    {[flag], state} = walk_scope([condition], state)
    outside? = &(&1.data.op == :parameter or depths[Tree.key(&1)] <= depth)

    used =
      for node <- Tree.nodes(leaves({body, List.to_tuple(clauses), last}), :scope, outside?),
          node.data.op != :constant and outside?.(node),
          do: node

    {_, state} = walk_scope(Enum.reverse(used), state)
    bindings = needed(used, [], state)

    {yes, specs, state} = subgraph(state, bindings, depths, depth + 1, &branch([], body, &1))
    {no, _, state} = subgraph(state, bindings, depths, depth + 1, &branch(clauses, last, &1))
    control(state, :cond, [Value.truth(flag) | values(bindings)], [then: yes, else: no], specs)
  end

  defp pure?(node, %{known: known}) do
    known? = &is_map_key(known, Tree.key(&1))
    [node] |> Tree.nodes(:scope, known?) |> Enum.all?(&(known?.(&1) or Clauses.pure?(&1)))
  end

  # Computes every clause, and needs no branch.
  defp select(clauses, last, state) do
    List.foldr(clauses, walk_all(leaves(last), state), fn {predicate, body}, {others, state} ->
      {[flag | own], state} = walk_all([predicate | leaves(body)], state)
      pick = &Value.new(:select, [Value.truth(flag), &1, &2], Value.spec(&1))

      {values, graph} =
        own |> Enum.zip_with(others, pick) |> Enum.map_reduce(state.graph, &Graph.add/2)

      {values, %{state | graph: graph}}
    end)
  end

  # A check would tell that a test has run. The first always does.
  defp run_test(%{harmless?: true} = test, _decided, state)
       when state.checks == [] or test.depth == state.depth do
    {[flag | _], state} = walk_all([test.predicate | test.shares], state)
    {Value.truth(flag), state}
  end

  # After an earlier clause has been chosen, it gives zeros that nothing reads.
  defp run_test(test, decided, %{depths: depths} = state) do
    bindings = needed(test.needs, [], state)

    {run, specs, state} =
      subgraph(state, bindings, depths, test.depth, fn inner ->
        {[flag | shared], inner} = walk_scope([test.predicate | test.shares], inner)
        {[Value.truth(flag) | shared], inner}
      end)

    zeros = Enum.map(specs, &Value.constant(0, &1))
    {skip, _, state} = subgraph(state, bindings, depths, test.depth, &{zeros, &1})

    {[flag | shared], state} =
      control(state, :cond, [decided | values(bindings)], [then: skip, else: run], specs)

    {flag, %{state | known: Enum.into(Clauses.shared(test, shared), state.known)}}
  end

  # Runs the body whose position is known as `:chosen`. The first of `bodies` has the position `from`.
  defp search([body], _from, state),
    do: walk_scope(body.roots, state.masks, %{state | depth: body.depth})

  defp search(bodies, from, %{depths: depths, depth: depth} = state) do
    {low, high} = Enum.split(bodies, div(length(bodies), 2))
    middle = from + length(low)
    bindings = needed(Enum.flat_map(bodies, & &1.needs), [:chosen], state)
    flag = Clauses.below(hd(state.known.chosen), middle)
    {yes, specs, state} = subgraph(state, bindings, depths, depth, &search(low, from, &1))
    {no, _, state} = subgraph(state, bindings, depths, depth, &search(high, middle, &1))
    control(state, :cond, [flag | values(bindings)], [then: yes, else: no], specs)
  end

  defp needed(nodes, keys, state) do
    for key <- Enum.uniq(keys ++ Enum.map(nodes, &Tree.key/1) ++ state.captured),
        do: {key, state.known[key]}
  end

  # Writes a closed graph with a parameter for each bound value. Returns its position in the
  # program and the types of its results.
  defp subgraph(outer, bindings, depths, depth, write) do
    {known, graph} =
      Enum.map_reduce(bindings, %Graph{}, fn {key, values}, graph ->
        {parameters, graph} = Enum.map_reduce(values, graph, &Graph.parameter(Value.spec(&1), &2))
        {{key, parameters}, graph}
      end)

    inner = %{outer | graph: graph, known: Map.new(known), depths: depths, depth: depth}
    {outputs, inner} = write.(%{inner | nesting: outer.nesting + 1})
    graphs = [Graph.finish(inner.graph, outputs) | inner.graphs]
    state = %{outer | graphs: graphs, callbacks: inner.callbacks, sources: inner.sources}
    {length(inner.graphs), Enum.map(outputs, &Value.spec/1), state}
  end

  # What a new scope starts with: its parameters, then the captured tensors.
  defp bindings(args, state),
    do: Enum.with_index(args, &{{:parameter, &2}, [&1]}) ++ captured(state)

  defp captured(state), do: Enum.map(state.captured, &{&1, state.known[&1]})
  defp values(bindings), do: Enum.flat_map(bindings, &elem(&1, 1))

  defp control(state, op, args, attributes, specs) do
    {results, graph} = Graph.control(state.graph, op, args, attributes, specs)
    {results, %{state | graph: graph}}
  end

  ## Calls to the host

  defp hook({name, default, data} = hook, state) do
    cond do
      active?(hook, state.opts) ->
        state |> host_call(data, Callback.hook(data, name, default), []) |> elem(1)

      # The hook is dropped, but its data may hold another that is not.
      state.hooks? ->
        data |> leaves() |> walk_all(state) |> elem(1)

      true ->
        state
    end
  end

  defp calls_hook?(%Expr{op: op} = expr, opts) when is_hook(op),
    do: expr |> Compat.hook_steps() |> elem(2) |> Enum.any?(&active?(&1, opts))

  defp calls_hook?(%Expr{}, _opts), do: false

  defp active?({name, default, _data}, opts), do: default != nil or name in opts[:hooks]

  defp host_call(state, data, callback, specs) do
    {args, state} = walk_all(leaves(data), state)
    call_back(state, args, callback, specs)
  end

  defp call_back(state, args, callback, specs) do
    id = map_size(state.callbacks)

    control(
      put_in(state.callbacks[id], callback),
      :host_call,
      args,
      [id: id, results: specs],
      specs
    )
  end
end
