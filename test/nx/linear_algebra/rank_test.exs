Code.require_file("support.exs", __DIR__)

defmodule Rexla.LinearAlgebra.RankTest do
  # Matrices that lack full rank, and those that only seem to because of their scale.
  use ExUnit.Case, async: true

  import Nx.Defn, only: [grad: 2]
  import Rexla.Matrices
  alias Nx.LinAlg
  alias Scholar.Linear.{LinearRegression, PolynomialRegression}

  @compile {:no_warn_undefined, [LinearRegression, PolynomialRegression]}

  defp both(fun, args), do: [compiled(fun, args), evaluated(fun, args)]

  # A product of factors of full rank, and its pseudoinverse from theirs.
  defp of_rank({m, n}, rank, type, seed) do
    {b, c} = {random({m, rank}, :f64, seed), random({rank, n}, :f64, seed + 100)}
    left = &LinAlg.solve(Nx.dot(&1, [0], &1, [0]), Nx.transpose(&1))
    inverse = Nx.dot(Nx.transpose(left.(Nx.transpose(c))), left.(b))
    {Nx.as_type(Nx.dot(b, c), type), inverse}
  end

  describe "pinv" do
    test "of rank 1, and of small values" do
      a = Nx.tensor([[0.1, 0.3], [0.3, 0.9]])
      for found <- both(&LinAlg.pinv/1, [a]), do: assert_within(found, a, 1.0e-6)

      small = Nx.tensor([[2.0e-5, 1.0e-5], [1.0e-5, 2.0e-5]])
      assert_within(LinAlg.pinv(small), times(Nx.f32([[2, -1], [-1, 2]]), 1.0e5 / 3), 1.0e-6)
    end

    test "of square, tall and wide matrices, with least_squares and matrix_rank" do
      for {shape, rank, type, bound} <- [
            {{4, 4}, 2, :f32, 1.0e-4},
            {{7, 3}, 2, :f32, 1.0e-4},
            {{3, 5}, 1, :f32, 1.0e-4},
            {{5, 4}, 3, :f64, 1.0e-10}
          ],
          {seed, scale} <- [{1, 1.0}, {2, 1.0e-6}, {3, 1.0e12}] do
        {a, inverse} = of_rank(shape, rank, type, seed)
        {a, inverse} = {times(a, scale), times(inverse, 1 / scale)}
        b = random({elem(shape, 0)}, type)
        all = &{LinAlg.pinv(&1), LinAlg.least_squares(&1, &2), LinAlg.matrix_rank(&1)}

        for found <- both(all, [a, b]),
            do: assert_within(found, {inverse, Nx.dot(inverse, b), Nx.tensor(rank)}, bound)
      end
    end

    test "of vectorized matrices, each by its own scale" do
      [{a, p}, {b, q}] = for rank <- [1, 2], do: of_rank({4, 3}, rank, :f32, rank)
      found = compiled(&LinAlg.pinv/1, [Nx.vectorize(Nx.stack([times(a, 1.0e8), b]), :x)])
      [first, second] = for at <- [0, 1], do: Nx.rename(Nx.devectorize(found)[at], [nil, nil])
      assert_within({first, second}, {times(p, 1.0e-8), q}, 1.0e-4)
    end

    @tag :host_only
    test "of a matrix that is large enough for single precision" do
      {a, inverse} = of_rank({90, 70}, 20, :f32, 1)
      assert_within(compiled(&LinAlg.pinv/1, [a]), inverse, 1.0e-4)
    end

    test "keeps a small singular value that the type resolves" do
      for {type, small} <- [f32: 1.0e-6, f64: 1.0e-9] do
        [a, inverse] = for x <- [small, 1 / small], do: Nx.tensor([[1, 0], [0, x]], type: type)
        assert_within(compiled(&LinAlg.pinv/1, [a]), inverse, 1.0e-6)
      end
    end

    @tag :scholar
    test "gives Scholar's regressions on one-hot features the means of the classes" do
      classes = Nx.remainder(Nx.pow(Nx.iota({30}), 2), 7) |> Nx.min(3)
      x = Nx.as_type(Nx.equal(Nx.new_axis(classes, 1), Nx.iota({1, 4})), :f32)
      y = Nx.add(Nx.take(Nx.f32([1, -2, 4, 0.5]), classes), times(random({30}, :f32), 0.1))
      means = Nx.dot(x, Nx.divide(Nx.dot(y, x), Nx.sum(x, axes: [0])))

      for {module, opts} <- [{LinearRegression, []}, {PolynomialRegression, [degree: 2]}],
          model <- both(&module.fit(&1, &2, opts), [x, y]) do
        # A jitted function gives the degree back as a tensor.
        assert_within(module.predict(struct(model, opts), x), means, 1.0e-5)
        assert Nx.to_number(Nx.reduce_max(Nx.abs(model.coefficients))) < 4
      end
    end
  end

  describe "invert" do
    test "a tenth of the identity, whose determinant underflows" do
      a = Nx.multiply(Nx.eye(50), 0.1)
      assert_within(compiled(&LinAlg.invert/1, [a]), times(identity(a), 10), 1.0e-6)

      # Nx folds this factor into the inverse's own products.
      found = compiled(&LinAlg.invert(Nx.multiply(&1, 0.1)), [identity(a)])
      assert_within(found, times(identity(a), 10), 1.0e-6)
    end

    test "at any scale, in a batch, and in each type" do
      for {a, scales, bound} <- [
            {definite(random({2, 2}, :f32)), [1.0e-30, 1.0e30], 1.0e-5},
            {definite(random({2, 5, 5}, :f32)), [1.0e-30, 1.0e30], 1.0e-5},
            {definite(random({4, 4}, :f64)), [1.0e-200, 1.0e200], 1.0e-12},
            {Nx.complex(random({3, 3}, :f32), identity(random({3, 3}, :f32))), [1.0e-20], 1.0e-5},
            {definite(random({3, 3}, :f16)), [0.01], 1.0e-2}
          ],
          scale <- scales do
        a = times(a, scale)
        assert_within(product(compiled(&LinAlg.invert/1, [a]), a), identity(a), bound)
      end
    end

    test "with rows and columns of very different scales" do
      a = definite(random({4, 4}, :f64))
      scales = Nx.f64([1.0e-12, 1.0e-9, 1.0, 1.0e6])
      outer = Nx.outer(scales, scales)
      found = compiled(&LinAlg.invert/1, [Nx.as_type(Nx.multiply(a, outer), :f32)])
      assert_within(Nx.multiply(found, outer), LinAlg.invert(a), 1.0e-4)
    end

    test "gives all NaN for a singular matrix at any scale, and spares the rest of its batch" do
      for {n, rank, type} <- [{3, 2, :f32}, {6, 5, :f32}, {6, 2, :f32}, {6, 5, :f64}],
          scale <- [1.0e-20, 1.0, 1.0e20] do
        {singular, _} = of_rank({n, n}, rank, type, n)
        regular = definite(random({n, n}, type))
        found = compiled(&LinAlg.invert/1, [Nx.stack([times(singular, scale), regular])])
        assert Enum.uniq(Nx.to_flat_list(found[0])) == [:nan]
        assert_within(Nx.dot(found[1], regular), identity(regular), 1.0e-4)
      end
    end

    test "in negative powers, and in the gradients that invert" do
      a = times(Nx.eye(6, type: :f32), 1.0e-8)
      ones = Nx.broadcast(1.0, {6, 6})
      slope = fn fun -> compiled(&grad(&1, fn a -> Nx.sum(fun.(a)) end), [a]) end

      assert_within(compiled(&LinAlg.matrix_power(&1, -2), [a]), times(a, 1.0e24), 1.0e-6)
      assert_within(slope.(&LinAlg.invert/1), times(ones, -1.0e16), 1.0e-6)
      assert_within(slope.(&LinAlg.solve(&1, identity(&1))), times(ones, -1.0e16), 1.0e-6)

      found = slope.(&LinAlg.triangular_solve(&1, identity(&1)))
      assert_within(found, times(Nx.tril(ones), -1.0e16), 1.0e-6)
    end

    test "a test of the determinant that the user wrote stays as it is" do
      bound = Nx.to_number(Nx.Constants.smallest_positive_normal(:f32)) * 1.0e3
      own = &{Nx.less_equal(Nx.abs(LinAlg.determinant(&1)), bound), LinAlg.invert(&1)}
      a = times(Nx.eye(4, type: :f32), 1.0e-10)
      assert_within(compiled(own, [a]), {Nx.u8(1), times(a, 1.0e20)}, 1.0e-6)
    end
  end

  test "a determinant in range survives partial products that are not" do
    for {diagonal, type, expected} <- [
          {[1.0e-30, 1.0e30, -1.0e30], :f32, -1.0e30},
          {[1.0e30, 1.0e30, 1.0e-30, -1.0e-30], :f32, -1.0},
          {List.duplicate(1.0e-30, 16) ++ List.duplicate(1.0e30, 16), :f32, 1.0},
          {[1.0e200, -1.0e200, 1.0e-200, 1.0e-200], :f64, -1.0},
          {[1.0e200, 1.0e200, 0.0, 1.0], :f64, 0.0},
          {[Complex.new(0, 1.0e200), 1.0e200, 1.0e-200, 1.0e-200], :c128, Complex.new(0, 1)}
        ] do
      a = Nx.make_diagonal(Nx.tensor(diagonal, type: type))
      assert_within(LinAlg.determinant(a), Nx.tensor(expected, type: type), 1.0e-5)
    end

    assert Nx.to_number(LinAlg.determinant(Nx.broadcast(1.0e30, {2, 2}))) == 0
  end

  test "the search for invert leaves a determinant of any type, or of a constant, alone" do
    for type <- [:u2, :s4, :u8, :s64, :f8, :f8_e4m3fn, :bf16, :c128] do
      a = Nx.as_type(Nx.tensor([[1, 1], [0, 1]]), type)
      assert_within(compiled(&LinAlg.determinant/1, [a]), Nx.tensor(1), 0)
    end

    assert Nx.to_number(compiled(fn -> LinAlg.determinant(Nx.broadcast(0, {4, 4})) end, [])) == 0
  end

  test "cholesky of a semidefinite matrix has zeros, and of an indefinite one NaN" do
    for n <- [2, 20], type <- [:f32, :c64] do
      expected = Nx.as_type(Nx.multiply(Nx.equal(Nx.iota({n, n}, axis: 1), 0), 5), type)
      assert_within(LinAlg.cholesky(Nx.broadcast(Nx.tensor(25, type: type), {n, n})), expected, 0)
    end

    assert Nx.to_number(LinAlg.cholesky(Nx.f32([[0, 1], [1, 0]]))[1][1]) == :nan
  end
end
