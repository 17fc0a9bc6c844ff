defmodule Rexla.Tree do
  @moduledoc false
  # Questions about an `Nx.Defn.Expr` as a whole, and rewrites of one. Each visits a shared node once.

  alias Nx.Defn.{Composite, Expr, Tree}
  alias Nx.Tensor, as: T

  @typep tensor :: Rexla.Value.tensor()

  @typedoc """
  `:all` goes into the bodies of loops and blocks, and `:scope` does not. A function chooses for each node.
  """
  @type mode :: :all | :scope | (tensor() -> :all | :scope)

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

  @doc "Replaces each leaf of a container by what `fun` makes of it and its item of the list."
  @spec zip_with(term(), [item], (term(), item -> term())) :: term() when item: term()
  def zip_with(container, items, fun) do
    {container, []} =
      Composite.traverse(container, items, fn leaf, [item | items] ->
        {fun.(leaf, item), items}
      end)

    container
  end

  @doc """
  The nodes that `roots` need, each before its operands. The operands of a node for which `stop?`
  holds are not followed.
  """
  @spec nodes([tensor()], mode(), (tensor() -> boolean())) :: [tensor()]
  def nodes(roots, mode, stop? \\ fn _ -> false end) do
    roots |> Enum.reduce({[], %{}}, &visit(&1, &2, mode, stop?)) |> elem(0)
  end

  @doc "The operands as the node sees them: each use has its own names and vectorized axes."
  @spec operands(tensor(), mode()) :: [tensor()]
  def operands(node, mode) do
    mode = mode_at(node, mode)
    {_, operands} = map_operands(node, mode, [], &{&1, [&1 | &2]})

    # A function's parameters are not those of the scope around it.
    for %T{data: %Expr{op: op}} = operand <- Enum.reverse(operands),
        op != :fun or mode == :all,
        do: operand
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

  @doc """
  Rewrites the nodes that `roots` need, operands first. Returns the new roots, and what each id became.

  `fun` is given each node, the same with its operands rewritten, and what is done so far. A node keeps
  its id if no operand changed. The ids in `done` become the nodes given there, and their operands are not followed.
  The inputs of a `custom_grad` count as operands, so that the result can still be differentiated.
  """
  @spec rewrite([tensor()], mode(), done, (tensor(), tensor(), done -> tensor())) ::
          {[tensor()], done}
        when done: %{term() => tensor()}
  def rewrite(roots, mode, done \\ %{}, fun),
    do: Enum.map_reduce(roots, done, &rewrite_node(&1, &2, {mode, fun, %{}}))

  @doc "Rewrites with a function of the node whose operands are rewritten already."
  @spec map([tensor()], mode(), (tensor() -> tensor())) :: [tensor()]
  def map(roots, mode, fun),
    do: roots |> rewrite(mode, fn _, node, _ -> fun.(node) end) |> elem(0)

  @doc "Replaces nodes of one scope, which are given by id."
  @spec substitute([tensor()], %{term() => tensor()}) :: [tensor()]
  def substitute(roots, nodes),
    do: roots |> rewrite(:scope, nodes, fn _, node, _ -> node end) |> elem(0)

  @doc "As `substitute/2`, but the replacements are also made within one another."
  @spec substitute_recursively([tensor()], mode(), %{term() => tensor()}) :: [tensor()]
  def substitute_recursively(roots, _mode, nodes) when nodes == %{}, do: roots

  def substitute_recursively(roots, mode, nodes) do
    how = {mode, fn _, node, _ -> node end, nodes}
    roots |> Enum.map_reduce(%{}, &rewrite_node(&1, &2, how)) |> elem(0)
  end

  @doc "Runs `fun` as Nx runs a function that it traces, so that what it builds are expressions."
  @spec tracing((-> [tensor()])) :: [tensor()]
  def tracing(fun) do
    Tuple.to_list(Nx.Defn.debug_expr_apply(fn -> List.to_tuple(fun.()) end, []))
  after
    # Nx leaves the function there, which would keep the program and its captured tensors alive.
    Process.delete(Nx.Defn.Debug)
  end

  @doc "A metadata node of the type of `node`, which may be a tuple's, that has the value `inner`."
  @spec metadata_like(tensor(), tensor() | tuple(), map()) :: tensor()
  def metadata_like(node, inner, metadata),
    do: Tree.put_args(put_in(node.data.op, :metadata), [inner, metadata])

  @doc "The node without vectorized axes, names or a context, so that Nx combines it with any other."
  @spec bare(tensor()) :: tensor()
  def bare(node) do
    node = Nx.devectorize(node)
    %{node | names: Enum.map(node.names, fn _ -> nil end), data: %{node.data | context: nil}}
  end

  # Uses of one node may differ in their names and vectorized axes, so each keeps its own.
  defp rewrite_node(%T{data: %Expr{id: id}} = node, done, {_mode, fun, replacements} = how) do
    {new, done} =
      case {done, replacements} do
        {%{^id => new}, _} ->
          {new, done}

        {_, %{^id => replacement}} ->
          {new, done} = rewrite_node(replacement, done, how)
          {new, Map.put(done, id, new)}

        _ ->
          {rebuilt, done} = rebuild(node, done, how)
          new = fun.(node, rebuilt, done)
          {new, Map.put(done, id, new)}
      end

    {%{node | data: new.data}, done}
  end

  defp rebuild(node, done, {mode, _fun, _replacements} = how) do
    operand = fn old, {done, changed?} ->
      {new, done} = rewrite_node(old, done, how)
      {new, {done, changed? or new.data.id != old.data.id}}
    end

    {args, {done, changed?}} =
      case map_operands(node, mode_at(node, mode), {done, false}, operand) do
        {[inner, %{custom_grad: {inputs, rule}} = metadata], acc} ->
          {inputs, acc} = Enum.map_reduce(inputs, acc, &operand.(Expr.tensor(&1), &2))
          {[inner, %{metadata | custom_grad: {inputs, rule}}], acc}

        other ->
          other
      end

    {if(changed?, do: Tree.put_args(node, args), else: node), done}
  end

  defp mode_at(node, mode), do: if(is_function(mode), do: mode.(node), else: mode)

  # Nx passes a block's options, which may follow its tensors, as if they were an operand.
  defp map_operands(node, mode, acc, fun) do
    Tree.apply_args(node, mode, acc, fn
      %T{data: %Expr{}} = operand, acc -> fun.(operand, acc)
      options, acc -> {options, acc}
    end)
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
