defmodule Rexla.Program.Clauses do
  @moduledoc false
  # Divides the nodes of a long `cond` between its steps, so that it needs no branch inside another
  # for each clause. `Rexla.Program` first runs one test for each clause, each only if none before it
  # has passed, and then finds the body by binary search.
  #
  # A test computes its predicate, and the nodes that its clause shares with later ones. Those are
  # the nodes that `Rexla.Tree.depths/1` places in the `else` of the clause before.

  alias Nx.Defn.Expr
  alias Rexla.{Compat, Tree, Value}
  require Compat

  # Testing a predicate over more elements costs more than a branch around it. Guessed.
  @max_speculated_elements 256

  @position {{:s, 32}, {}}

  @typedoc """
  `:needs` are the nodes from outside, and `:shares` those that later steps need. `:harmless?` says
  that nobody can tell whether the test has run.
  """
  @type test :: %{
          predicate: Value.tensor(),
          depth: non_neg_integer(),
          needs: [Value.tensor()],
          shares: [Value.tensor()],
          harmless?: boolean()
        }
  @type body :: %{roots: [Value.tensor()], depth: non_neg_integer(), needs: [Value.tensor()]}

  @doc """
  Takes each predicate and the leaves of each body, the last one included, for a `cond` at `depth`.
  Returns the nodes to compute beforehand, the tests and the bodies.
  """
  @spec divide([Value.tensor()], [[Value.tensor()]], map(), non_neg_integer()) ::
          {[Value.tensor()], [test()], [body()]}
  def divide([first | _] = predicates, bodies, depths, depth) do
    level = &if(&1.data.op == :parameter, do: depth, else: max(depths[Tree.key(&1)], depth))

    bodies =
      for {roots, at} <- Enum.with_index(bodies) do
        own = depth + min(at + 1, length(predicates))
        %{roots: roots, depth: own, needs: roots |> split(own, level) |> elem(1)}
      end

    # A test needs only those before it, so going backwards finds all that each must share.
    {tests, wanted} =
      predicates
      |> Enum.with_index(depth)
      |> Enum.reverse()
      |> Enum.map_reduce(want(%{}, Enum.flat_map(bodies, & &1.needs), level), fn
        {predicate, ^depth}, wanted ->
          {%{predicate: predicate, depth: depth, needs: [], shares: [], harmless?: true}, wanted}

        {predicate, own}, wanted ->
          shares = wanted_at(wanted, own)
          {inside, needs} = split([predicate | shares], own, level)
          test = %{predicate: predicate, depth: own, needs: needs, shares: shares}
          {Map.put(test, :harmless?, Enum.all?(inside, &harmless?/1)), want(wanted, needs, level)}
      end)

    {[first | wanted_at(wanted, depth)], Enum.reverse(tests), bodies}
  end

  @doc "A clause's position, as a scalar of the graph."
  @spec position(non_neg_integer()) :: Value.t()
  def position(at), do: Value.constant(at, @position)

  @spec below(Value.t(), non_neg_integer()) :: Value.t()
  def below(chosen, at), do: Value.new(:less, [chosen, position(at)], {{:u, 8}, {}})

  @doc "The position of the first clause that has passed, after the test at `at` gave `flag`."
  @spec first(Value.t(), Value.t(), non_neg_integer(), Value.t()) :: Value.t()
  def first(chosen, flag, at, none) do
    passed = Value.new(:select, [flag, position(at), none], @position)
    Value.new(:min, [chosen, passed], @position)
  end

  @doc "Pairs the key of each node that `test` shares with its part of `values`."
  @spec shared(test(), [Value.t()]) :: [{term(), [Value.t()]}]
  def shared(test, values) do
    {pairs, []} =
      Enum.map_reduce(test.shares, values, fn node, values ->
        {own, rest} = Enum.split(values, result_count(node))
        {{Tree.key(node), own}, rest}
      end)

    pairs
  end

  @doc "Whether the node itself is sure to end, and calls nothing of the user's."
  @spec pure?(Value.tensor()) :: boolean()
  def pure?(%{data: %Expr{op: op}}),
    do: not Compat.is_hook(op) and op not in ~w(while block runtime_call reduce window_reduce)a

  # The nodes of `roots` at level `own` or deeper, and those outside that they use.
  defp split(roots, own, level) do
    outside? = &(level.(&1) < own)

    roots
    |> Tree.nodes(:scope, outside?)
    |> Enum.reverse()
    |> Enum.reject(&(&1.data.op == :constant))
    |> Enum.split_with(&(not outside?.(&1)))
  end

  defp want(wanted, nodes, level) do
    Enum.reduce(nodes, wanted, fn node, wanted ->
      Map.update(wanted, level.(node), [node], &[node | &1])
    end)
  end

  defp wanted_at(wanted, level),
    do: wanted |> Map.get(level, []) |> Enum.reverse() |> Enum.uniq_by(&Tree.key/1)

  defp result_count(%{data: %Expr{op: :token}}), do: 0
  defp result_count(%{type: {:tuple, count}}), do: count
  defp result_count(_node), do: 1

  defp harmless?(node) do
    small? = &(Nx.flat_size(&1) <= @max_speculated_elements)

    node.data.op != :cond and pure?(node) and
      Enum.all?([node | Tree.operands(node, :scope)], small?)
  end
end
