defmodule Rexla.Deferred.Fusion do
  @moduledoc false
  # One graph for an op and the deferred ops that it needs, and the choice of those to store.
  #
  # A backend never learns whether a value will be used again. So a cheap one is first computed
  # inside its user's kernel, and stored when a second user turns up. None is computed more than
  # three times, and a costly one only once, unless it was a part of an attention.

  alias Rexla.{Executable, Graph, Lowering, Value}

  @enforce_keys [:name, :steps, :kept]
  defstruct @enforce_keys

  @typedoc "`:kept` has the positions of the steps that the graph returns after the last one."
  @type t :: %__MODULE__{name: atom(), steps: [map()], kept: [non_neg_integer()]}

  @typedoc """
  An encoded op, how often it has been computed, and for each operand the position of its step, or
  `nil` for the graph's next parameter.
  """
  @type step :: {binary(), non_neg_integer(), [non_neg_integer() | nil]}

  # Reading these through their indices is no slower than reading a stored copy.
  @free [:broadcast, :iota, :eye, :reshape, :squeeze]
  @views [:transpose | @free]
  @reductions [:sum, :reduce_max]

  @spec new([step()]) :: t()
  def new(steps) do
    steps =
      for {{code, evaluations, links}, at} <- Enum.with_index(steps) do
        {op, args, spec, opts} = :erlang.binary_to_term(code)

        %{
          at: at,
          op: op,
          args: args,
          spec: spec,
          opts: opts,
          evaluations: evaluations,
          links: links
        }
      end

    [last | earlier] = Enum.reverse(steps)

    {spared, reused, reduced} =
      {attention(last, earlier), reused([last | earlier]), reduced(steps)}

    kept =
      for step <- Enum.reverse(earlier),
          step.op not in @free and step.at not in spared,
          step.op == :dot or step.at in reduced or step.evaluations >= 2 or
            (step.evaluations == 1 and step.at in reused and step.op not in @views),
          do: step.at

    %__MODULE__{name: last.op, steps: steps, kept: kept}
  end

  @spec graph(t()) :: Executable.graph()
  def graph(%{steps: steps, kept: kept}) do
    {values, graph} = Enum.reduce(steps, {%{}, %Graph{}}, &add/2)
    Graph.finish(graph, Enum.map([length(steps) - 1 | kept], &values[&1]))
  end

  # The steps that new work uses, directly or through views.
  defp reused(latest_first) do
    Enum.reduce(latest_first, MapSet.new(), fn step, used ->
      if step.evaluations == 0 or (step.op in @views and step.at in used),
        do: Enum.into(step.links, used),
        else: used
    end)
  end

  # Reductions, and what follows from them at their size. Pending, each holds far more than it takes.
  defp reduced(steps) do
    Enum.reduce(steps, %{}, fn %{spec: {_, shape}} = step, sizes ->
      size = Tuple.product(shape)

      if step.op in @reductions or Enum.any?(step.links, &(sizes[&1] == size)),
        do: Map.put(sizes, step.at, size),
        else: sizes
    end)
    |> Map.keys()
  end

  # The steps of a new product's softmax that the last step multiplies. If any of them were stored,
  # the compiler could not make one kernel that stores no scores.
  defp attention(%{op: :dot, links: links}, earlier) do
    for link <- links,
        new = Enum.filter(needed(link, earlier), &(&1.evaluations == 0)),
        [:dot, :reduce_max, :sum] -- Enum.map(new, & &1.op) == [],
        step <- new,
        do: step.at
  end

  defp attention(_last, _earlier), do: []

  # The steps behind `link`, as far as the nearest products.
  defp needed(link, latest_first) do
    latest_first
    |> Enum.flat_map_reduce(MapSet.new([link]), fn step, wanted ->
      cond do
        step.at not in wanted -> {[], wanted}
        step.op == :dot -> {[step], wanted}
        true -> {[step], Enum.into(step.links, wanted)}
      end
    end)
    |> elem(0)
  end

  defp add(step, {values, graph}) do
    {args, {[], graph}} = operands(step.args, {step.links, graph}, values)
    {value, graph} = step.op |> Lowering.lower(args, step.spec, step.opts) |> Graph.add(graph)

    # A later op must see no more than it would of a stored tensor, or its rounding could change.
    value = %Value{id: value.id, type: value.type, shape: value.shape}
    {Map.put(values, step.at, value), graph}
  end

  defp operands({:operand, spec}, {[nil | links], graph}, _values) do
    {value, graph} = Graph.parameter(spec, graph)
    {value, {links, graph}}
  end

  defp operands({:operand, spec}, {[link | links], graph}, values),
    do: {Value.reshape(values[link], elem(spec, 1)), {links, graph}}

  defp operands({:literal, number, spec}, acc, _values), do: {Value.constant(number, spec), acc}

  defp operands(list, acc, values) when is_list(list),
    do: Enum.map_reduce(list, acc, &operands(&1, &2, values))

  defp operands(other, acc, _values), do: {other, acc}
end
