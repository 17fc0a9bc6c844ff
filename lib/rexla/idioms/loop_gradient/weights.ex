defmodule Rexla.Idioms.LoopGradient.Weights do
  @moduledoc false
  # The gradient of a loop's weights is a sum of thin products, each of which passes over the whole
  # sum. Recording their operands instead makes it one deep product after the loop.

  alias Nx.Defn.Expr
  alias Nx.Tensor, as: T
  alias Rexla.Tree

  @typep tensor :: Rexla.Value.tensor()

  @typedoc "A product, or its transpose, and the position of the cotangent that it adds to."
  @type term_at :: {tensor(), non_neg_integer()}

  @doc "Takes the thin products out of each part of `step` that only adds to its own seed."
  @spec defer([tensor()], [tensor()]) :: {[tensor()], [term_at()]}
  def defer(step, seeds) do
    uses =
      Enum.frequencies_by(
        step ++ Enum.flat_map(Tree.nodes(step, :scope), &Tree.operands(&1, :scope)),
        & &1.data.id
      )

    step
    |> Enum.zip(seeds)
    |> Enum.with_index()
    |> Enum.map_reduce([], fn {{sum, seed}, at}, deferred ->
      {thin, rest} = sum |> terms(uses) |> Enum.split_with(&thin?/1)

      if thin != [] and uses[seed.data.id] == 1 and Enum.any?(rest, &(&1.data.id == seed.data.id)),
        do: {Enum.reduce(rest, &Nx.add(&2, &1)), deferred ++ Enum.map(thin, &{&1, at})},
        else: {sum, deferred}
    end)
  end

  @doc "What each iteration must record for those products."
  @spec operands([term_at()]) :: [tensor()]
  def operands(deferred) do
    deferred |> Enum.flat_map(&factors(elem(&1, 0))) |> Enum.uniq_by(& &1.data.id)
  end

  @doc "Adds the products to the cotangents, given a full tape of `operands/1`."
  @spec add(tuple(), [term_at()], tuple()) :: tuple()
  def add(cotangents, deferred, tape) do
    rows = Map.new(Enum.zip_with(operands(deferred), Tuple.to_list(tape), &{&1.data.id, &2}))

    Enum.reduce(deferred, cotangents, fn {product, at}, cotangents ->
      put_elem(cotangents, at, Nx.add(elem(cotangents, at), total(product, rows)))
    end)
  end

  defp total(%T{data: %Expr{op: :transpose, args: [product, axes]}}, rows),
    do: Nx.transpose(total(product, rows), axes: axes)

  defp total(%T{data: %Expr{args: [left, left_axes, _, right, right_axes, _]}}, rows) do
    deeper = &[0 | Enum.map(&1, fn axis -> axis + 1 end)]
    Nx.dot(rows[left.data.id], deeper.(left_axes), rows[right.data.id], deeper.(right_axes))
  end

  defp terms(%T{data: %Expr{op: :add, args: args, id: id}} = sum, uses) do
    if uses[id] == 1 and Enum.all?(args, &({&1.shape, &1.type} == {sum.shape, sum.type})),
      do: Enum.flat_map(args, &terms(&1, uses)),
      else: [Tree.bare(sum)]
  end

  defp terms(node, _uses), do: [Tree.bare(node)]

  defp thin?(term) do
    factors = factors(term)
    factors != [] and 2 * Enum.sum_by(factors, &Nx.size/1) <= Nx.size(term)
  end

  defp factors(%T{data: %Expr{op: :transpose, args: [inner, _]}}), do: factors(inner)

  defp factors(%T{data: %Expr{op: :dot, args: [left, _, [], right, _, []]}}),
    do: [Tree.bare(left), Tree.bare(right)]

  defp factors(_node), do: []
end
