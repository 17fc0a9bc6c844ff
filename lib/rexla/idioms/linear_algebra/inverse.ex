defmodule Rexla.Idioms.LinearAlgebra.Inverse do
  @moduledoc false
  # `Nx.LinAlg.invert/1` gives NaN for a matrix whose determinant is under a fixed bound. But a
  # determinant goes with the `n`-th power of the scale, and says little about the condition. So
  # the inverse is replaced with one whose test no scale changes. Nx's gradients of solves and
  # factorisations invert too, and are mended with it.

  alias Nx.Block.LinAlg
  alias Nx.Defn.Expr
  alias Nx.Tensor, as: T
  alias Rexla.Idioms.LinearAlgebra.{Index, Pattern}
  alias Rexla.{Lowering, Tree, Value}

  @doc "The operands of determinants, which may be those of `invert`."
  @spec determinants([Value.tensor()]) :: [Value.tensor()]
  def determinants(nodes) do
    operands =
      for %T{data: %Expr{op: :block, args: [%LinAlg.Determinant{}, [a] | _]}} <- nodes, do: a

    Enum.uniq_by(operands, & &1.data.id)
  end

  @spec replacements([Value.tensor()], Index.t()) :: Index.replacements()
  def replacements(operands, index) do
    for a <- Enum.map(operands, &Tree.bare/1),
        %T{data: %Expr{op: :metadata, args: [template, _]}} <- [trace(a)],
        pattern = %Pattern{index: index, source: a},
        test = Enum.find(Pattern.own_nodes(pattern, [template]), &test?/1),
        match <- Pattern.matches(pattern, [template]),
        {inverse, singular?} = invert(a),
        {node, new} <- [{template, Nx.as_type(inverse, template.type)}, {test, singular?}],
        into: %{},
        do: {match[node.data.id].data.id, new}
  end

  # Nx vectorizes a batch before it takes the determinants. A gradient uses the inverse without the
  # metadata that holds its rule.
  defp trace(a) do
    names = for axis <- Enum.drop(Nx.axes(a), -2), do: :"batch_#{axis}"
    Nx.LinAlg.invert(Nx.vectorize(a, names))
  rescue
    # What Nx cannot invert, such as a constant whose folding fails, has only a determinant.
    _ in [ArgumentError, ArithmeticError, FunctionClauseError] -> nil
  end

  # A second derivative branches on the same comparison.
  defp test?(node),
    do: match?(%Expr{op: :less_equal, args: [%T{data: %Expr{op: :abs}}, _]}, node.data)

  defp invert(a) do
    a = Nx.as_type(a, Lowering.Block.working_type(a.type))
    scales = row_scales(a)
    a = Nx.divide(a, scales)
    inverse = Nx.LinAlg.solve(a, Nx.eye(a.shape, type: a.type))
    epsilon = Nx.Constants.epsilon(scales.type)
    singular? = Nx.logical_or(lost_pivot?(a, epsilon), lost_determinant?(a, inverse, epsilon))
    everywhere = Nx.broadcast(singular?, a.shape, axes: Nx.axes(singular?))
    result = Nx.select(everywhere, :nan, Nx.divide(inverse, Nx.LinAlg.adjoint(scales)))

    # The mark tells the check for NaN that this constant is no mask.
    {Expr.metadata(result, %{rexla_op: :invert}), singular?}
  end

  # Whether a pivot is no larger than the rounding error of the terms that cancelled to leave it.
  defp lost_pivot?(a, epsilon) do
    [_p, l, u] = Tree.leaves(Nx.LinAlg.lu(a))
    noise = Nx.multiply(Nx.sum(crossed(l, u), axes: [-1]), epsilon)
    Nx.any(Nx.less_equal(Nx.abs(Nx.take_diagonal(u)), noise), axes: [-1])
  end

  # Whether a change in the last bit of each element could make the determinant 0. The sum is the
  # determinant's relative condition number, which is `n` for any triangular matrix.
  defp lost_determinant?(a, inverse, epsilon) do
    condition = Nx.sum(crossed(a, inverse), axes: [-2, -1])
    Nx.logical_not(Nx.less(Nx.multiply(condition, epsilon), 1))
  end

  # The magnitudes of the terms on the diagonal of a product.
  defp crossed(a, b), do: Nx.multiply(Nx.abs(a), Nx.abs(Nx.LinAlg.adjoint(b)))

  # A power of two near the largest element of each row. Dividing by it rounds nothing.
  defp row_scales(a) do
    largest = Nx.reduce_max(Nx.abs(a), axes: [-1], keep_axes: true)
    {_, bits} = type = largest.type
    exponent = Nx.bitcast(Nx.Constants.infinity(type), {:u, bits})
    power = largest |> Nx.bitcast({:u, bits}) |> Nx.bitwise_and(exponent) |> Nx.bitcast(type)
    Nx.max(power, Nx.Constants.smallest_positive_normal(type))
  end
end
