defmodule Rexla.Fuzz.Subjects do
  @moduledoc false
  # Functions of one tensor whose values must not depend on what surrounds them, each with a random
  # operand from the process's `:rand` state. Operands are near 1 in size and well-conditioned.
  #
  # Scaling the operand by `c` scales each result by `c` to the power of its degree. A function that
  # is not homogeneous has `nil` for its degrees.

  alias Nx.LinAlg

  @enforce_keys [:name, :fun, :operand, :degrees]
  defstruct @enforce_keys ++ [free_signs?: false]

  @factorisations ~w(qr eigh svd cholesky lu solve triangular_solve invert determinant matrix_power
                     pinv least_squares matrix_rank norm)a
  @functions ~w(exp expm1 sigmoid sin cos tanh sinh atan asinh erf erfc floor)a
  @others ~w(function power sign sum mean product reduce_max variance covariance median softmax
             standardize cumulative_sum cumulative_max sort argsort argmax top_k window_max
             window_mean dot attention conv fft pad take indexed_add)a

  def names, do: @factorisations ++ @others

  @doc "With `large?`, some matrices are large enough to be computed in single precision."
  def new(name, large?) when name in @factorisations do
    n = if large? and one_in(8), do: Enum.random(64..70), else: Enum.random(2..5)
    struct!(__MODULE__, [name: name] ++ factorisation(name, n, Enum.random([:f32, :f64])))
  end

  def new(name, _large?) do
    shape = {Enum.random(3..9), Enum.random(3..40)}
    {fun, degrees} = other(name, Enum.random([0, 1]))
    operand = normal(shape) |> Nx.as_type(Enum.random([:f32, :f64]))
    %__MODULE__{name: name, fun: fun, operand: operand, degrees: degrees}
  end

  defp factorisation(:qr, n, type) do
    {m, mode} = Enum.random([{n, :complete}, {n + 2, :reduced}, {n - 1, :reduced}])
    # The first columns of a wide matrix alone decide `q`.
    a = if m < n, do: Nx.concatenate([matrix(m, m), normal({m, 1})], axis: 1), else: matrix(m, n)

    [
      fun: &LinAlg.qr(&1, mode: mode),
      operand: arrange(a, type),
      degrees: [0, 1],
      free_signs?: true
    ]
  end

  defp factorisation(:eigh, n, type) do
    signs = for _ <- 1..n, do: Enum.random([-1, 1])
    a = hermitian(Nx.multiply(spectrum(n), Nx.tensor(signs)))
    [fun: &LinAlg.eigh/1, operand: arrange(a, type), degrees: [1, 0], free_signs?: true]
  end

  defp factorisation(:svd, n, type) do
    {m, full?} = Enum.random([{n, true}, {n, false}, {2 * n, false}, {max(n - 1, 2), false}])
    fun = &LinAlg.svd(&1, full_matrices?: full?)
    [fun: fun, operand: arrange(matrix(m, n), type), degrees: [0, 1, 0], free_signs?: true]
  end

  defp factorisation(:cholesky, n, type),
    do: [fun: &LinAlg.cholesky/1, operand: arrange(hermitian(spectrum(n)), type), degrees: [0.5]]

  defp factorisation(:lu, n, type),
    do: [fun: &LinAlg.lu/1, operand: arrange(matrix(n, n), type), degrees: [0, 0, 1]]

  defp factorisation(:solve, n, type),
    do: [fun: &LinAlg.solve(&1, ramp(&1)), operand: arrange(matrix(n, n), type), degrees: [-1]]

  defp factorisation(:triangular_solve, n, type) do
    opts = [left_side: one_in(2), transform_a: Enum.random([:none, :transpose])]
    a = arrange(Nx.tril(hermitian(spectrum(n))), type)
    [fun: &LinAlg.triangular_solve(&1, ramp(&1), opts), operand: a, degrees: [-1]]
  end

  # The next three keep the determinant in range, which they need where no compiler sees them whole.
  # Nx's gradient of a vectorized inverse is ill-typed where it does not raise.
  defp factorisation(:invert, n, type) do
    a = Nx.devectorize(arrange(small(n), type), keep_names: false)
    [fun: &LinAlg.invert/1, operand: a, degrees: [-1]]
  end

  defp factorisation(:determinant, n, type),
    do: [fun: &LinAlg.determinant/1, operand: arrange(small(n), type), degrees: [min(n, 5)]]

  defp factorisation(:matrix_power, n, type) do
    power = Enum.random([-2, -1, 3])
    [fun: &LinAlg.matrix_power(&1, power), operand: Nx.as_type(small(n), type), degrees: [power]]
  end

  defp factorisation(:pinv, n, type),
    do: [fun: &LinAlg.pinv/1, operand: of_any_rank(n, type), degrees: [-1]]

  defp factorisation(:least_squares, n, type) do
    fun = &LinAlg.least_squares(&1, ramp(&1)[[.., 0]])
    [fun: fun, operand: of_any_rank(n, type), degrees: [-1]]
  end

  defp factorisation(:matrix_rank, n, type),
    do: [fun: &LinAlg.matrix_rank/1, operand: of_any_rank(n, type), degrees: [0]]

  defp factorisation(:norm, n, type) do
    ord = Enum.random([nil, :nuclear, :inf, 1, -2])
    [fun: &LinAlg.norm(&1, ord: ord), operand: Nx.as_type(matrix(n, n), type), degrees: [1]]
  end

  defp other(:function, _axis) do
    op = Enum.random(@functions)
    {&apply(Nx, op, [&1]), nil}
  end

  defp other(:power, _axis) do
    Enum.random([
      {&Nx.sqrt(Nx.abs(&1)), [0.5]},
      {&Nx.cbrt/1, [1 / 3]},
      {&Nx.pow(&1, 3), [3]},
      {&Nx.rsqrt(Nx.abs(&1)), [-0.5]}
    ])
  end

  defp other(:sign, _axis), do: {&Nx.sign/1, [0]}
  defp other(:product, _axis), do: {&Nx.product(&1[0..2], axes: [0]), [3]}
  defp other(:variance, axis), do: {&Nx.variance(&1, axes: [axis]), [2]}
  defp other(:covariance, _axis), do: {&Nx.covariance/1, [2]}
  defp other(:softmax, axis), do: {&softmax(&1, axis), nil}
  defp other(:top_k, _axis), do: {&Nx.top_k(&1, k: 2), [1, 0]}
  defp other(:dot, axis), do: {&Nx.dot(&1, [axis], &1, [axis]), [2]}
  defp other(:attention, _axis), do: {&Nx.dot(softmax(Nx.dot(&1, [1], &1, [1]), 1), &1), nil}
  defp other(:fft, axis), do: {&Nx.real(Nx.fft(&1, axis: axis)), [1]}
  defp other(:pad, _axis), do: {&Nx.pad(&1, 0, [{1, -1, 0}, {0, 2, 1}]), [1]}
  defp other(:take, axis), do: {&Nx.take(&1, Nx.tensor([2, 0, 2]), axis: axis), [1]}
  defp other(:indexed_add, _axis), do: {&Nx.indexed_add(&1, Nx.tensor([[1], [1]]), &1[0..1]), [1]}

  defp other(:standardize, axis) do
    opts = [axes: [axis], keep_axes: true]
    {&Nx.divide(Nx.subtract(&1, Nx.mean(&1, opts)), Nx.standard_deviation(&1)), [0]}
  end

  defp other(:conv, _axis) do
    image = &Nx.reshape(&1, {1, 1, Nx.axis_size(&1, 0), :auto})
    {&Nx.conv(image.(&1), image.(&1[[0..1, 0..2]]), padding: :same), [2]}
  end

  defp other(name, axis) when name in [:sum, :mean, :reduce_max],
    do: {&apply(Nx, name, [&1, [axes: [axis]]]), [1]}

  defp other(name, axis) when name in [:median, :cumulative_sum, :cumulative_max, :sort],
    do: {&apply(Nx, name, [&1, [axis: axis]]), [1]}

  defp other(name, axis) when name in [:argsort, :argmax],
    do: {&apply(Nx, name, [&1, [axis: axis]]), [0]}

  defp other(name, axis) when name in [:window_max, :window_mean],
    do: {&apply(Nx, name, [&1, {2, 3}, [padding: :same, strides: axis + 1]]), [1]}

  defp softmax(x, axis) do
    opts = [axes: [axis], keep_axes: true]
    weights = Nx.exp(Nx.subtract(x, Nx.reduce_max(x, opts)))
    Nx.divide(weights, Nx.sum(weights, opts))
  end

  # A constant of the operand's shape, to solve for.
  defp ramp(a), do: Nx.cos(Nx.iota(a.shape, type: a.type))

  # A matrix alone, or with a multiple of itself in a batch, which may be vectorized.
  defp arrange(a, type) do
    a = Nx.as_type(a, type)
    batch = Nx.stack([a, Nx.multiply(a, 1.5)])
    Enum.random([a, a, batch, Nx.vectorize(batch, :x)])
  end

  defp of_any_rank(n, type) do
    {m, rank} = {n + Enum.random(-1..2), Enum.random([n, div(n, 2)])}
    Nx.as_type(matrix(m, n, min(rank, m)), type)
  end

  defp small(n), do: matrix(min(n, 5), min(n, 5))

  defp matrix(m, n, rank \\ nil) do
    rank = rank || min(m, n)
    Nx.dot(Nx.multiply(orthonormal(m, rank), spectrum(rank)), [1], orthonormal(n, rank), [1])
  end

  defp hermitian(values) do
    v = orthonormal(Nx.size(values), Nx.size(values))
    Nx.dot(Nx.multiply(v, values), [1], v, [1])
  end

  # Evenly spread from 1 to 2, so that each vector is well determined.
  defp spectrum(n), do: Nx.f64(for(i <- 1..n, do: 1 + i / n))
  defp orthonormal(m, n), do: elem(LinAlg.qr(normal({m, n})), 0)

  defp normal(shape),
    do: Nx.reshape(Nx.f64(for(_ <- 1..Tuple.product(shape), do: :rand.normal())), shape)

  defp one_in(n), do: :rand.uniform(n) == 1
end
