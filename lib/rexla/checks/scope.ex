defmodule Rexla.Checks.Scope do
  @moduledoc false
  # The order in which the nodes of one scope are written and checked, and how each is used.
  #
  # That is the order in which the program made them, which their ids have: see `in_order/1`. An op
  # whose elements reach the outputs only through the sides of selects is checked after the last of
  # those, and only where it is chosen. So `select(x > 0, log(x), 0)` passes.

  alias Nx.Defn.Expr
  alias Nx.Tensor, as: T
  alias Rexla.{Lowering, Tree, Value}

  @enforce_keys [:steps, :uses, :divided]
  defstruct @enforce_keys

  @typedoc """
  How a user passes on each element of an operand: to the same place or places, to its place in
  another shape, only where a condition has this truth, or as one result of a `cond`. A root may be
  `:given` the key of its mask.
  """
  @type role ::
          :same
          | :reshaped
          | {:where, Value.tensor(), boolean()}
          | {:element, non_neg_integer()}
          | {:given, term()}

  @typedoc """
  Only nodes of which some elements may go unused are in `:uses`. `:divided` has those that nothing
  but divisions reads.
  """
  @type t :: %__MODULE__{
          steps: [{:write | :check, Value.tensor()}],
          uses: %{term() => [{Value.tensor(), role()}]},
          divided: %{term() => boolean()}
        }

  @elementwise Lowering.Elementwise.ops()

  @doc """
  Calls `fun`, so that the ids of the expressions that it makes rise. They are references, which each
  scheduler counts for itself, so the process must not move to another meanwhile.
  """
  @spec in_order((-> result)) :: result when result: term()
  def in_order(fun) do
    bind = Function.capture(:erlang, :process_flag, 2)
    before = bind.(:scheduler, :erlang.system_info(:scheduler_id))

    try do
      fun.()
    after
      bind.(:scheduler, before)
    end
  end

  @doc """
  The nodes in `known` are written already. What only a `cond` needs is left to it. `masks` has a key
  or `nil` for each of the first roots.
  """
  @spec new([Value.tensor()], [term()], %{term() => term()}) :: t()
  def new(roots, masks, known) do
    given? = &(&1.data.op in [:parameter, :constant] or is_map_key(known, Tree.key(&1)))

    edges =
      for node <- Tree.nodes(roots, :scope, given?), not given?.(node) do
        {node, Enum.reject(Tree.operands(node, :scope), given?)}
      end

    own = own(edges, roots)
    ranks = ranks(edges)
    uses = Enum.reduce(edges, root_uses(roots, masks), &add_uses(&1, &2, own))
    uses = for {id, [_ | _] = some} <- uses, into: %{}, do: {id, some}
    due = due(edges, uses, ranks)

    steps =
      for {%{data: %{id: id}} = node, _} <- edges,
          is_map_key(own, id),
          step <- [
            {ranks[id], 0, ranks[id], {:write, node}},
            {due[id], 1, ranks[id], {:check, node}}
          ],
          do: step

    %__MODULE__{
      steps: steps |> Enum.sort_by(&Tuple.delete_at(&1, 3)) |> Enum.map(&elem(&1, 3)),
      uses: uses,
      divided: divided(edges, roots)
    }
  end

  defp id(%T{data: %Expr{id: id}}), do: id

  defp own(edges, roots) do
    for {%{data: %{op: op, id: user}}, operands} <- edges,
        op != :cond,
        operand <- operands,
        reduce: Map.new(roots, &{id(&1), true}) do
      %{^user => _} = own -> Map.put(own, id(operand), true)
      own -> own
    end
  end

  # A rewrite can leave a node older than an operand, which must come first all the same.
  defp ranks(edges) do
    edges
    |> Enum.reverse()
    |> Enum.with_index()
    |> Enum.reduce(%{}, fn {{node, operands}, index}, ranks ->
      latest = Enum.max([id(node) | for(operand <- operands, do: elem(ranks[id(operand)], 0))])
      Map.put(ranks, id(node), {latest, index})
    end)
  end

  defp root_uses(roots, masks) do
    for {root, key} <- Enum.zip(roots, Stream.concat(masks, Stream.cycle([nil]))), reduce: %{} do
      uses -> put_use(uses, root, root, if(key, do: {:given, key}, else: :all))
    end
  end

  defp add_uses({node, operands}, uses, own) do
    roles =
      if is_map_key(own, id(node)),
        do: roles(node.data, operands, match?([_ | _], uses[id(node)])),
        else: Enum.map(operands, &{&1, :all})

    Enum.reduce(roles, uses, fn {operand, role}, uses -> put_use(uses, operand, node, role) end)
  end

  defp put_use(uses, operand, user, role),
    do: Map.update(uses, id(operand), add_use([], user, role), &add_use(&1, user, role))

  defp add_use(uses, _node, role) when uses == :all or role == :all, do: :all
  defp add_use(uses, node, role), do: [{node, role} | uses]

  # `partly?` says whether some of the node's own elements may go unused.
  defp roles(%Expr{op: :select, args: [condition, yes, no]}, _operands, partly?),
    do: [
      {condition, if(partly?, do: :same, else: :all)},
      {yes, {:where, condition, true}},
      {no, {:where, condition, false}}
    ]

  defp roles(
         %Expr{op: :elem, args: [%{data: %{op: :cond}} = tuple, position]},
         _operands,
         _partly?
       ),
       do: [{tuple, {:element, position}}]

  # A program that asks for these expects them.
  defp roles(%Expr{op: op}, _operands, _partly?) when op in [:is_nan, :is_infinity], do: []

  defp roles(expr, operands, partly?),
    do: Enum.map(operands, &{&1, if(partly?, do: role(expr), else: :all)})

  defp role(%Expr{op: op}) when op in @elementwise, do: :same
  defp role(%Expr{op: :metadata, args: [%T{} | _]}), do: :same
  defp role(%Expr{op: op}) when op in [:reshape, :squeeze], do: :reshaped

  defp role(%Expr{op: :broadcast, args: [_, shape, axes]}),
    do: if(axes == Enum.take(Nx.axes(shape), -length(axes)), do: :same, else: :all)

  defp role(%Expr{}), do: :all

  defp due(edges, uses, ranks) do
    Enum.reduce(edges, %{}, fn {%{data: %{id: id}}, _}, due ->
      users = for {user, _role} <- Map.get(uses, id, []), rank = due[id(user)], do: rank
      Map.put(due, id, Enum.max([ranks[id] | users]))
    end)
  end

  defp divided(edges, roots) do
    for {%{data: %{op: op, id: user}}, operands} <- edges,
        operand <- operands,
        reduce: Map.new(roots, &{id(&1), false}) do
      divided ->
        divides? = op == :divide or (op in [:reshape, :squeeze, :metadata] and divided[user])
        Map.update(divided, id(operand), divides?, &(&1 and divides?))
    end
  end
end
