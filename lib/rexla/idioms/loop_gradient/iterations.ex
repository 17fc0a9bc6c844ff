defmodule Rexla.Idioms.LoopGradient.Iterations do
  @moduledoc false
  # The number of iterations of a loop that counts from one constant to another.

  alias Nx.Defn.Expr
  alias Nx.Tensor, as: T
  alias Rexla.Idioms.LoopGradient.{Dataflow, Loop}
  alias Rexla.Value

  @mirrored %{
    less: :greater,
    less_equal: :greater_equal,
    greater: :less,
    greater_equal: :less_equal
  }

  @doc "It is `nil` for a loop of any other form."
  @spec known(Loop.t(), [Value.tensor()]) :: non_neg_integer() | nil
  def known(loop, initial) do
    origin = Dataflow.origins([loop.condition | loop.body])
    state = Map.new(Enum.zip(Loop.id(loop), Enum.zip(initial, loop.body)))
    progression = &progression(origin.(&1), state, origin)

    case origin.(loop.condition).data do
      %Expr{op: op, args: [a, b]} when is_map_key(@mirrored, op) ->
        case {progression.(a), progression.(b)} do
          {{first, step}, {limit, 0}} -> count(op, first, step, limit, a.type)
          {{limit, 0}, {first, step}} -> count(@mirrored[op], first, step, limit, b.type)
          _ -> nil
        end

      %Expr{} ->
        nil
    end
  end

  # An integer's first value, and what each iteration adds to it.
  defp progression(%T{data: %Expr{op: :parameter, id: id}}, state, origin) do
    {initial, next} = state[id]
    first = integer(initial)
    step = step(origin.(next), id, origin)
    if first && step, do: {first, step}
  end

  defp progression(node, _state, _origin), do: if(limit = integer(node), do: {limit, 0})

  defp step(%T{data: %Expr{id: id}}, id, _origin), do: 0

  defp step(%T{data: %Expr{op: :add, args: [amount, counter]}}, id, origin),
    do: if(origin.(counter).data.id == id, do: integer(amount))

  defp step(%T{data: %Expr{op: :subtract, args: [counter, amount]}}, id, origin),
    do: if(origin.(counter).data.id == id && integer(amount), do: -integer(amount))

  defp step(_next, _id, _origin), do: nil

  defp integer(%T{data: %Expr{op: :metadata, args: [%T{} = inner, _]}}), do: integer(inner)

  defp integer(%T{data: %Expr{op: :constant, args: [number]}, type: type}),
    do: if(is_integer(number) and Value.holds?(type, number), do: number)

  defp integer(_node), do: nil

  # A counter that would wrap around is left to be counted at run time.
  defp count(op, first, step, limit, type) do
    last = limit + Map.get(%{less: -1, greater: 1}, op, 0)
    rising? = op in [:less, :less_equal]

    if step != 0 and rising? == step > 0 do
      count = Range.size(first..last//step)
      if Value.holds?(type, first + count * step), do: count
    end
  end
end
