defmodule Rexla.Idioms.LinearAlgebra.Pattern do
  @moduledoc false
  # Finds the copies of a template in a program.
  #
  # The template was traced on a node of the program, its source, so Nx folded it just as it folded
  # the copies. Ops, attributes and extents must agree. Types need not, because a cotangent may be
  # narrower than its value.

  alias Nx.Defn.Expr
  alias Nx.Tensor, as: T
  alias Rexla.Idioms.LinearAlgebra.Index
  alias Rexla.{Tree, Value}

  @enforce_keys [:index, :source]
  defstruct [:index, :source, holes: [], wildcards: []]

  @typedoc "A hole of the template matches any node, and a wildcard any number."
  @type t :: %__MODULE__{
          index: Index.t(),
          source: Value.tensor(),
          holes: [Value.tensor()],
          wildcards: [number()]
        }

  @typedoc "The program's node for each node of the template, by its id. Constants are left out."
  @type match :: %{term() => Value.tensor()}

  @doc "The matches that have a copy of each of the `roots`."
  @spec matches(t(), [Value.tensor()]) :: [match()]
  def matches(pattern, roots) do
    Enum.reduce(roots, [%{}], fn root, matches ->
      candidates = if matches == [], do: [], else: candidates(pattern, root)

      for match <- matches,
          node <- candidates,
          match = unify(root, node, match, pattern),
          do: match
    end)
  end

  @doc "The nodes in the scope of a template's `roots`, down to those that the program has too."
  @spec own_nodes(t(), [Value.tensor()]) :: [Value.tensor()]
  def own_nodes(%{index: index}, roots) do
    old? = &is_map_key(index, &1.data.id)
    roots |> Tree.nodes(:scope, old?) |> Enum.reject(old?)
  end

  # Only a node that the source reaches through the same ops can be a copy. Following those up
  # from the source keeps the search near it, however large the program is.
  defp candidates(%{index: index, source: source} = pattern, root) do
    case route(root, %{source.data.id => []}, pattern) do
      {[_ | _] = ops, _} -> List.foldr(ops, [source], &users(&1, &2, index))
      _ -> []
    end
  end

  defp users(op, nodes, index) do
    users = for node <- nodes, user <- Index.users(index, node), user.data.op == op, do: user
    Enum.uniq_by(users, & &1.data.id)
  end

  # The ops on the shortest way down to the source, or `nil`.
  defp route(%T{data: %Expr{id: id, op: op}} = node, known, pattern) do
    cond do
      is_map_key(known, id) or is_map_key(pattern.index, id) ->
        {known[id], known}

      gradient_input?(node) ->
        route(hd(node.data.args), known, pattern)

      true ->
        {routes, known} = Enum.map_reduce(Index.operands(node), known, &route(&1, &2, pattern))
        shortest = routes |> Enum.reject(&is_nil/1) |> Enum.min_by(&length/1, fn -> nil end)
        ops = shortest && [op | shortest]
        {ops, Map.put(known, id, ops)}
    end
  end

  # Tracing a derivative wraps the source and the holes in these, which a copy lacks.
  defp gradient_input?(%T{data: expr}),
    do: match?(%Expr{op: :metadata, args: [_, %{Nx.Defn.Grad => :to_grad}]}, expr)

  # Extends the match, or gives `nil`.
  defp unify(_template, _node, nil, _pattern), do: nil
  defp unify(%T{data: %Expr{id: id}}, %T{data: %Expr{id: id}}, match, _pattern), do: match

  defp unify(%T{data: %Expr{id: id}} = template, %T{data: %Expr{}} = node, match, pattern) do
    cond do
      is_map_key(match, id) -> if match[id].data.id == node.data.id, do: match
      id == pattern.source.data.id -> nil
      Enum.any?(pattern.holes, &(&1.data.id == id)) -> Map.put(match, id, node)
      true -> unify_nodes(template, node, match, pattern)
    end
  end

  defp unify(%T{} = template, %T{} = tensor, match, _pattern),
    do: if(template.data == tensor.data, do: match)

  defp unify([template | templates], [term | terms], match, pattern),
    do: unify(templates, terms, unify(template, term, match, pattern), pattern)

  defp unify(template, term, match, pattern) when is_tuple(template) and is_tuple(term),
    do: unify(Tuple.to_list(template), Tuple.to_list(term), match, pattern)

  defp unify(%module{} = template, %module{} = struct, match, pattern),
    do: unify(Map.values(template), Map.values(struct), match, pattern)

  defp unify(template, term, match, pattern) do
    if template == term or wildcard?(template, pattern), do: match
  end

  defp wildcard?(term, pattern),
    do: is_number(term) and Enum.any?(pattern.wildcards, &(&1 == term))

  defp unify_nodes(%T{data: expr} = template, %T{data: %Expr{op: op}} = node, match, pattern) do
    cond do
      gradient_input?(template) ->
        unify(hd(expr.args), node, match, pattern)

      expr.op != op or extents(template) != extents(node) ->
        nil

      op == :constant ->
        unify(expr.args, node.data.args, match, pattern)

      true ->
        match = unify(compared(expr), compared(node.data), match, pattern)
        match && Map.put(match, expr.id, node)
    end
  end

  # A block's struct stands for its body, and metadata does not change a value.
  defp compared(%Expr{op: :block, args: args}), do: Enum.take(args, 2)
  defp compared(%Expr{op: :metadata, args: args}), do: Enum.take(args, 1)
  defp compared(%Expr{args: args}), do: args

  defp extents(node), do: elem(Value.spec(node), 1)
end
