defmodule Rexla.LinearAlgebraTest do
  use Rexla.Case, async: true
  alias Nx.LinAlg

  defp product(a, b) do
    batch = Enum.drop(Nx.axes(a), -2)
    Nx.dot(a, [-1], batch, b, [-2], batch)
  end

  defp scaled(a, values), do: Nx.multiply(a, Nx.new_axis(values, -2))
  defp gram(a), do: product(LinAlg.adjoint(a), a)
  defp identity(shape, type), do: reference(&Nx.eye(&1, type: type), [shape])

  # Far from singular, with the large elements off the diagonal so that rows must be exchanged.
  defp regular(a),
    do: reference(&Nx.add(&1, Nx.reverse(Nx.multiply(Nx.eye(&1.shape), 8), axes: [-1])), [a])

  defp dominant(a), do: reference(&Nx.add(&1, Nx.multiply(Nx.eye(&1.shape), 8)), [a])

  test "triangular_solve from either side, transformed, for matrices and vectors" do
    a = dominant(complex_sample({2, 3, 3}, :c64))

    for {shape, opts} <- [
          {{2, 3, 4}, []},
          {{2, 3, 4}, [lower: false, transform_a: :transpose]},
          {{2, 4, 3}, [left_side: false]},
          {{2, 4, 3}, [left_side: false, lower: false, transform_a: :transpose]},
          {{2, 3}, [left_side: false, lower: false]}
        ] do
      assert_near(&LinAlg.triangular_solve(&1, &2, opts), [a, sample(shape, :f32)], 1.0e-6)
    end

    args = [plain([[Complex.new(0, 1), 0], [1, 1]]), plain([1, 0])]
    expected = plain([Complex.new(0, 1), Complex.new(0, -1)])
    assert_near(&LinAlg.triangular_solve(&1, &2, transform_a: :conjugate), args, expected, 1.0e-6)
  end

  test "solve, invert and determinant" do
    for {a, bound} <- [
          {sample({2, 4, 4}, :f64), 1.0e-9},
          {complex_sample({2, 4, 4}, :c64), 1.0e-5}
        ] do
      a = regular(a)
      assert_near(&LinAlg.solve/2, [a, sample({2, 4}, :s32)], bound)
      assert_near(&product(LinAlg.invert(&1), &1), [a], identity(a.shape, a.type), bound)
      assert_near(&Nx.divide(LinAlg.determinant(&1), 4096), [a], bound)
    end
  end

  test "a small determinant in double precision is in range though its products are not" do
    {big, tiny} = {2.0 ** 520, 2.0 ** -700}

    for type <- [:f64, :c128],
        {rows, expected} <- [
          {[[big, big], [big, big + big / 2 ** 40]], 2.0 ** 1000},
          {[[big, big], [big, big]], 0.0},
          {[[big, tiny], [big, 3 * tiny]], 2.0 ** -179},
          {[[big, 0, 0], [0, 0, tiny], [0, tiny, 0]], -(2.0 ** -880)},
          {[[tiny, big, 0], [0, big, 0], [0, 0, big]], 2.0 ** 340},
          {[[big, 0, 0], [big, tiny, 0], [big, 0, tiny]], 2.0 ** -880},
          {[[tiny, big], [0, 2.0 ** -340]], 2.0 ** -1040},
          {[[big, 0, 0], [0, 1 / big, 0], [0, 0, (1 + 2.0 ** -50) / big]],
           (1 + 2.0 ** -50) / big},
          {[[tiny, 0, 0], [0, big, 0], [0, 0, big]], 2.0 ** 340}
        ] do
      assert_gives(&LinAlg.determinant/1, [plain(rows, type)], plain(expected, type))
    end

    huge = plain([[2.0e300, 1.0e300], [1.0e300, 3.0e300]], :f64)
    assert_gives(&LinAlg.determinant/1, [huge], plain(:infinity, :f64))
  end

  test "a small determinant is exact, and an odd permutation's is -1" do
    assert_gives(&LinAlg.determinant/1, [plain([[1, 2], [3, 4]], :u8)], plain(-2.0))
    assert_gives(&LinAlg.determinant/1, [plain([[2, 0, 1], [1, 3, 2], [1, 1, 4]])], plain(18.0))
    exchanged = reference(&Nx.take(Nx.eye(5), &1), [plain([1, 2, 3, 0, 4])])
    assert_gives(&LinAlg.determinant/1, [exchanged], plain(-1.0))
  end

  test "a singular system does not raise, and its inverse is all NaN" do
    for rows <- [[[1, 2, 3], [4, 5, 6], [7, 8, 9]], List.duplicate([1, 2, 3, 4], 4)] do
      a = plain(rows, :f32)
      assert_gives(&LinAlg.invert/1, [a], reference(&Nx.broadcast(:nan, &1), [a]))
    end

    args = [plain([[1.0, 0.0], [1.0, 0.0]]), plain([1.0, 2.0])]
    assert_gives(&LinAlg.triangular_solve/2, args, plain([1.0, :infinity]))
    assert_gives(&Nx.is_infinity(LinAlg.solve(&1, &2)[1]), args, plain(1, :u8))
  end

  test "cholesky and lu, which are unique" do
    for a <- [sample({2, 4, 4}, :f32), complex_sample({3, 3}, :c64)] do
      assert_near(&LinAlg.cholesky/1, [reference(&gram/1, [dominant(a)])], 1.0e-5)
      assert_near(&LinAlg.lu/1, [regular(a)], 1.0e-5)
    end

    assert_near(&LinAlg.lu/1, [plain([[1, 2, 3], [2, 1, 9], [7, 8, 1]])], 1.0e-5)
  end

  test "qr reconstructs, with orthonormal columns" do
    for {a, mode, k} <- [
          {sample({2, 4, 3}, :f32), :reduced, {2, 3, 3}},
          {complex_sample({4, 2}, :c64), :complete, {4, 4}},
          {sample({2, 3}, :f32), :reduced, {2, 2}}
        ] do
      fun = fn a ->
        {q, r} = LinAlg.qr(a, mode: mode)
        {product(q, Nx.triu(r)), gram(q)}
      end

      assert_near(fun, [a], {a, identity(k, a.type)}, 1.0e-5)
    end
  end

  test "eigh reconstructs, with eigenvalues by descending magnitude" do
    for a <- [sample({2, 4, 4}, :f32), complex_sample({3, 3}, :c64)] do
      a = reference(&Nx.add(&1, LinAlg.adjoint(&1)), [a])

      fun = fn a ->
        {values, vectors} = LinAlg.eigh(a)
        {product(scaled(vectors, values), LinAlg.adjoint(vectors)), gram(vectors)}
      end

      assert_near(fun, [a], {a, identity(a.shape, a.type)}, 1.0e-5)
    end

    assert_near(&elem(LinAlg.eigh(&1), 0), [plain([[0, 2], [2, -3]])], plain([-4.0, 1.0]), 1.0e-5)
  end

  test "svd reconstructs, reduced and full" do
    for shape <- [{2, 4, 3}, {2, 5}] do
      a = sample(shape, :f32)

      fun = fn a ->
        {u, s, vt} = LinAlg.svd(a, full_matrices?: false)
        product(scaled(u, s), vt)
      end

      assert_near(fun, [a], a, 1.0e-5)
    end

    fun = fn a ->
      {u, s, vt} = LinAlg.svd(a)
      {gram(u), s, gram(vt)}
    end

    expected = {identity(3, :f32), plain([4.0, 3.0]), identity(2, :f32)}
    assert_near(fun, [plain([[3, 0], [0, -4], [0, 0]])], expected, 1.0e-5)
  end

  test "narrow floats go through f32, and keep their type" do
    for type <- [:f16, :bf16] do
      a = plain([[4, 2], [2, 10]], type)
      assert_gives(&LinAlg.cholesky/1, [a], plain([[2, 0], [1, 3]], type))
      assert_gives(&LinAlg.solve/2, [a, plain([8, 22], type)], plain([1, 2], type))
    end
  end

  test "gradients of solves and of unique factors" do
    a = reference(&gram/1, [dominant(sample({3, 3}, :f64))])

    lu = fn a -> then(LinAlg.lu(a), fn {_p, l, u} -> Nx.add(l, u) end) end

    for fun <- [&LinAlg.solve(&1, &1[0]), &LinAlg.cholesky/1, lu] do
      assert_near(&Nx.Defn.grad(&1, fn a -> Nx.sum(Nx.sin(fun.(a))) end), [a], 1.0e-6)
    end
  end

  # The loss is half the squared norm of `a`, rebuilt from factors whose signs are free.
  @tag :host_only
  test "a gradient uses the same factors forwards and backwards" do
    a = reference(&gram/1, [plain([[2.0, -1.0, 0.5], [0.5, 1.0, 0.0], [-1.0, 0.25, 1.5]])])

    for rebuild <- [
          fn a -> then(LinAlg.qr(a), fn {q, r} -> product(q, r) end) end,
          fn a -> then(LinAlg.svd(a), fn {u, s, vt} -> product(scaled(u, s), vt) end) end
        ] do
      loss = &Nx.divide(Nx.sum(Nx.pow(rebuild.(&1), 2)), 2)
      assert_near(&Nx.Defn.grad(&1, loss), [a], a, 1.0e-2)
    end
  end
end
