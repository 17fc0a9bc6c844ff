defmodule Rexla.Program.Masks do
  @moduledoc false
  # Writes, for a node of a checked scope, flags for the elements that reach an output through the
  # selects after it. `nil` stands for all. Each node's mask is written once.

  alias Rexla.Checks.{Flags, Scope}
  alias Rexla.{Graph, Tree, Value}

  @enforce_keys [:uses, :walk]
  defstruct @enforce_keys ++ [written: %{}]

  @type t :: %__MODULE__{uses: map(), walk: function(), written: %{term() => Value.t() | nil}}

  @typedoc "The state of `Rexla.Program`, and the masks."
  @type acc :: {map(), t()}

  @spec new(Scope.t(), function()) :: t()
  def new(scope, walk), do: %__MODULE__{uses: scope.uses, walk: walk}

  @spec of(Value.tensor(), acc()) :: {Value.t() | nil, acc()}
  def of(%{data: %{id: id}} = node, {_state, masks} = acc) do
    case masks do
      %{written: %{^id => mask}} ->
        {mask, acc}

      %{uses: %{^id => uses}} ->
        {mask, {state, masks}} = union(uses, shape(node), acc)
        {mask, {state, put_in(masks.written[id], mask)}}

      %{} ->
        {nil, acc}
    end
  end

  @doc "The mask of each result of a `cond` that is about to be written, as far as it is known by then."
  @spec of_results(Value.tensor(), acc()) :: {[Value.t() | nil], acc()}
  def of_results(node, {state, %{written: written} = masks}) do
    {each, {state, _}} = results(node, {state, masks})
    # A mask that could not be known yet may be by the time that it is next asked for.
    {each, {state, %{masks | written: written}}}
  end

  defp results(%{type: {:tuple, count}, data: %{id: id}}, {_state, masks} = acc) do
    elements = Enum.group_by(Map.get(masks.uses, id, []), &elem(&1, 1), &{elem(&1, 0), :same})

    Enum.map_reduce(0..(count - 1)//1, acc, fn position, acc ->
      case elements[{:element, position}] do
        [{element, _} | _] = uses -> union(uses, shape(element), acc)
        nil -> {nil, acc}
      end
    end)
  end

  defp results(node, acc), do: with({mask, acc} <- of(node, acc), do: {[mask], acc})

  defp union(uses, shape, acc) do
    {each, {state, masks} = acc} = Enum.map_reduce(uses, acc, &through(&1, shape, &2))

    if nil in each do
      {nil, acc}
    else
      {mask, graph} = each |> Flags.either(shape) |> Graph.add(state.graph)
      {mask, {%{state | graph: graph}, masks}}
    end
  end

  defp through({_root, {:given, key}}, shape, {state, _} = acc) do
    [mask] = state.known[key]
    {if(mask.shape == shape, do: mask), acc}
  end

  defp through({user, role}, shape, acc) do
    {mask, acc} = of(user, acc)
    {mask, acc} = chosen(role, mask, shape(user), acc)
    fit = if role == :reshaped, do: &Value.reshape/2, else: &Flags.unbroadcast/2
    {mask && fit.(mask, shape), acc}
  end

  defp chosen({:where, condition, side}, mask, shape, {state, masks} = acc) do
    if condition.data.op in [:parameter, :constant] or
         is_map_key(state.known, Tree.key(condition)) do
      {[value], state} = masks.walk.(condition, state)
      flags = if side, do: Value.truth(value), else: Flags.negation(Value.truth(value))
      {flags |> Flags.broadcast(shape) |> Flags.only(mask), {state, masks}}
    else
      {mask, acc}
    end
  end

  defp chosen(_role, mask, _shape, acc), do: {mask, acc}

  defp shape(node), do: elem(Value.spec(node), 1)
end
