defmodule Rexla.Idioms.LoopGradient.Recognition do
  @moduledoc false
  # Tells Nx's gradient loops from those that a user wrote.
  #
  # A loop is Nx's if the installed Nx, asked for the gradient of its first half, writes the same loop
  # node for node. An Nx that differentiates loops in another way therefore never matches.

  alias Nx.Defn.Expr
  alias Nx.Tensor, as: T
  alias Rexla.Idioms.LoopGradient.Loop
  alias Rexla.{Tree, Value}

  @doc "The loops that may be gradients, by `Loop.id/1`. Nx never uses the first half of their results."
  @spec candidates([Loop.t()], [Value.tensor()]) :: %{term() => Loop.t()}
  def candidates(loops, nodes) do
    candidates = for loop <- loops, plausible?(loop), into: %{}, do: {Loop.id(loop), loop}

    used =
      for %T{data: %Expr{op: :elem, args: [%T{type: {:tuple, size}} = tuple, at]}} <- nodes,
          candidates != %{} and tuple.data.op == :while and at < div(size, 2),
          uniq: true,
          do: Loop.id(Loop.new(tuple))

    Map.drop(candidates, used)
  end

  @doc "The loop of which `loop` is Nx's gradient."
  @spec forward(Loop.t()) :: {:ok, Loop.t()} | :error
  def forward(loop) do
    with true <- plausible?(loop),
         {parameters, cotangents} = Loop.halves(loop.parameters),
         {body, pullback} = Loop.halves(loop.body),
         forward = %{loop | parameters: parameters, body: body},
         {:ok, derived} <- derive(forward, cotangents),
         true <- same?(pullback, derived) do
      {:ok, forward}
    else
      _ -> :error
    end
  end

  @doc "The loop that the user wrote, under any number of gradients."
  @spec written(Loop.t()) :: Loop.t()
  def written(loop) do
    case forward(loop) do
      {:ok, forward} -> written(forward)
      :error -> loop
    end
  end

  defp plausible?(%Loop{parameters: parameters} = loop) do
    {state, cotangents} = Loop.halves(parameters)

    state != [] and Enum.map(state, & &1.shape) == Enum.map(cotangents, & &1.shape) and
      not consecutive?(List.last(state).data.id, hd(cotangents).data.id) and
      reads_only?([loop.condition | Enum.take(loop.body, length(state))], length(state))
  end

  # A user can write Nx's loop node for node, and only the ids then tell the two apart. A `while`
  # makes all its parameters in one go, whereas Nx adds the cotangents' after the forward loop exists.
  # References count up on each scheduler, so two that are consecutive rule out a gradient.
  defp consecutive?(first, second) do
    [{prefix, a}, {other_prefix, b}] =
      for id <- [first, second] do
        numbers = id |> :erlang.ref_to_list() |> :string.lexemes(~c"<.>") |> tl()
        {Enum.drop(numbers, -1), List.to_integer(List.last(numbers))}
      end

    prefix == other_prefix and b == a + 1
  end

  defp reads_only?(roots, count) do
    Enum.all?(Tree.nodes(roots, :scope), fn node ->
      node.data.op != :parameter or hd(node.data.args) < count
    end)
  end

  defp derive(forward, cotangents) do
    holes = &Enum.map(&1, fn like -> %{like | data: Loop.placeholder(like, like.type).data} end)
    [parameters, body] = Enum.map([forward.parameters, forward.body], &List.to_tuple/1)

    gradient =
      Nx.Defn.grad(List.to_tuple(holes.(forward.parameters)), fn initial ->
        results = initial |> Expr.while(nil, parameters, forward.condition, body) |> Tree.leaves()
        Nx.Defn.Kernel.custom_grad(Expr.tensor(0.0), results, fn _ -> holes.(cotangents) end)
      end)

    case Enum.filter(Tree.nodes([elem(gradient, 0)], :scope), &(&1.data.op == :while)) do
      [%T{type: {:tuple, size}} = node] when size == 2 * tuple_size(body) ->
        {:ok, node |> Loop.new() |> Map.fetch!(:body) |> Loop.halves() |> elem(1)}

      _ ->
        :error
    end
  rescue
    # What Nx cannot differentiate is not half of a gradient.
    ArgumentError -> :error
  end

  defp same?(left, right), do: compare(left, right, %{}) != :differ

  # Returns the pairs of nodes that are known to be equal.
  defp compare(_left, _right, :differ), do: :differ

  defp compare(%T{data: %Expr{} = a} = left, %T{data: %Expr{} = b} = right, equal) do
    cond do
      a.id == b.id or is_map_key(equal, {a.id, b.id}) -> equal
      a.op != b.op or Value.spec(left) != Value.spec(right) -> :differ
      true -> compare(a.args, b.args, Map.put(equal, {a.id, b.id}, true))
    end
  end

  defp compare([a | left], [b | right], equal), do: compare(left, right, compare(a, b, equal))

  # A hook with no name of its own is given a new one each time that it is traced.
  defp compare(%{name: _, callback: _, expr: left}, %{name: _, callback: _, expr: right}, equal),
    do: compare(left, right, equal)

  defp compare({:named, _, _}, {:named, _, _}, equal), do: equal

  defp compare(left, right, equal) when is_tuple(left) and is_tuple(right),
    do: compare(Tuple.to_list(left), Tuple.to_list(right), equal)

  defp compare(left, right, equal) when is_map(left) and is_map(right),
    do: compare(Map.to_list(left), Map.to_list(right), equal)

  # Closures and references differ between two traces of the same code.
  defp compare(left, right, equal) when is_function(left) and is_function(right), do: equal
  defp compare(left, right, equal) when is_reference(left) and is_reference(right), do: equal
  defp compare(left, right, equal), do: if(left == right, do: equal, else: :differ)
end
