Code.require_file("support.exs", __DIR__)

defmodule Rexla.LinearAlgebra.GradientTest do
  # A factorisation is the same algorithm beside and under a gradient as it is alone.
  use ExUnit.Case, async: true

  import Nx.Defn
  import Rexla.Matrices
  alias Nx.LinAlg

  defp factorisations do
    [
      qr: &LinAlg.qr/1,
      eigh: &LinAlg.eigh(symmetric(&1)),
      svd: &LinAlg.svd/1,
      thin_svd: &LinAlg.svd(&1, full_matrices?: false),
      cholesky: &LinAlg.cholesky(definite(&1)),
      lu: &LinAlg.lu/1,
      solve: &LinAlg.solve(&1, Nx.cos(&1)),
      determinant: &LinAlg.determinant/1,
      invert: &LinAlg.invert/1
    ]
  end

  defp losses(names \\ Keyword.keys(factorisations())),
    do: for({name, fun} <- Keyword.take(factorisations(), names), do: {name, &loss(fun.(&1))})

  defp assert_native_gradient(fun, a, name) do
    assert count(:while, &grad(&1, fun), [a]) == 0, "#{name} runs a default body"
    assert_gradient(fun, a, name)
  end

  defp derivative(fun), do: &loss(grad(&1, fun))

  test "eigh of small values beside an unrelated gradient" do
    small = Nx.tensor([[2.0e-5, 1.0e-5], [1.0e-5, 2.0e-5]])
    both = &{elem(LinAlg.eigh(&1), 0), grad(&2, fn y -> Nx.sin(y) end)}
    assert_within(elem(compiled(both, [small, 1.0]), 0), Nx.tensor([3.0e-5, 1.0e-5]), 1.0e-6)
    assert count(:while, both, [small, 1.0]) == 0
  end

  test "a value does not change when it is differentiated" do
    a = Nx.tensor([[2.0, 1.0], [1.0, 3.0]])

    for {name, fun} <- losses([:qr, :eigh, :svd, :thin_svd]) do
      {value, _} = compiled(&value_and_grad(&1, fun), [a])
      assert_within(value, compiled(fun, [a]), 1.0e-6, name)
    end
  end

  test "first derivatives use the native factors" do
    for {name, fun} <- losses(), do: assert_native_gradient(fun, random({4, 4}, :f64), name)
  end

  test "tall matrices, odd sizes, and options other than the default" do
    for {fun, shape} <- [
          {&LinAlg.qr(&1, eps: 1.0e-3), {5, 3}},
          {&LinAlg.svd(&1, full_matrices?: false, max_iter: 7), {5, 3}},
          {&then(LinAlg.svd(&1), fn {u, s, vt} -> {u[[.., 0..2]], s, vt} end), {5, 3}},
          {&LinAlg.eigh(symmetric(&1), eps: 0.5, max_iter: 2), {3, 3}},
          {&LinAlg.eigh/1, {1, 1}}
        ] do
      assert_native_gradient(&loss(fun.(&1)), random(shape, :f64), inspect(shape))
    end
  end

  # Nx's rule has the inverse of the permutation, which differs for a cycle of three rows.
  test "the gradient of lu where rows rotate" do
    a = Nx.tensor([[1, 5, 2], [0, 1, 7], [9, 1, 1]], type: :f64)
    for {name, fun} <- losses([:lu, :solve]), do: assert_gradient(fun, a, name)
  end

  # Nx's rule for the branch in `pinv` counts twice whatever else has reached its operand.
  test "pinv among other uses of its operand" do
    for {fun, shape} <- [
          {&Nx.multiply(LinAlg.pinv(&1), &1), {3, 3}},
          {&then(Nx.sin(&1), fn x -> Nx.dot(x, LinAlg.least_squares(x, &1[[.., 0]])) end),
           {4, 2}},
          {&{LinAlg.pinv(&1), LinAlg.pinv(&1), LinAlg.pinv(Nx.cos(&1))}, {4, 2}},
          {&then(LinAlg.pinv(&1), fn p -> Nx.multiply(LinAlg.pinv(definite(p)), p) end), {3, 3}},
          {&then(Nx.sin(&1), fn x -> Nx.multiply(LinAlg.pinv(x), x) end), {3}},
          {&Nx.add(LinAlg.pinv(times(&1, 0)), &1), {3, 3}}
        ] do
      assert_native_gradient(&loss(fun.(&1)), random(shape, :f64), inspect(fun))
    end

    [a, b] = [random({4, 2}, :f64), random({4}, :f64)]
    fit = &grad(&1, fn {a, b} -> Nx.sum(LinAlg.least_squares(a, b)) end)
    assert_within(elem(compiled(fit, [{a, b}]), 1), Nx.sum(LinAlg.pinv(a), axes: [0]), 1.0e-12)
  end

  test "second derivatives" do
    for {name, fun} <- losses([:qr, :eigh, :cholesky, :invert]),
        do: assert_native_gradient(derivative(fun), random({3, 3}, :f64), name)
  end

  # Its rule uses the result of its branch, which a second derivative then goes through.
  test "the second derivative of invert among other uses of its operand" do
    fun = derivative(&loss(LinAlg.invert(definite(&1))))
    shapes = if batched_gradients?(), do: [{3, 3}, {2, 3, 3}], else: [{3, 3}]
    for shape <- shapes, do: assert_gradient(fun, random(shape, :f64), inspect(shape))
  end

  # Its rule inverts, and each of the three gradients traces a body, whose signs must all agree.
  @tag :host_only
  test "the third derivative of qr" do
    fun = &then(LinAlg.qr(&1), fn {q, r} -> loss({Nx.pow(q, 2), Nx.pow(r, 2)}) end)
    assert_gradient(derivative(derivative(fun)), random({3, 3}, :f64))
  end

  test "a second derivative of svd raises, as Nx gets it wrong" do
    [thin_svd: fun] = losses([:thin_svd])
    second = fn -> compiled(&grad(&1, derivative(fun)), [random({3, 3}, :f64)]) end
    error = assert_raise ArgumentError, second
    if batched_gradients?(), do: assert(error.message =~ "Gram matrix")
  end

  test "the gradient of a complex eigh raises too" do
    a = symmetric(Nx.complex(random({2, 2}, :f32), random({2, 2}, :f32, 1)))
    size = &then(LinAlg.eigh(&1), fn {w, v} -> loss({Nx.abs(w), Nx.abs(v)}) end)
    assert_raise ArgumentError, ~r/eigh.*complex/, fn -> compiled(&grad(&1, size), [a]) end
  end

  test "batches and vectorized matrices" do
    a = random({2, 3, 3}, :f64)
    names = if batched_gradients?(), do: [:eigh, :qr, :cholesky, :lu], else: [:eigh]

    for {name, fun} <- losses(names) do
      assert_native_gradient(fun, a, name)
      if batched_gradients?(), do: assert_native_gradient(fun, Nx.vectorize(a, :x), name)
    end
  end

  test "eigh of a slice of a batch, and with a cotangent that is constant or absent" do
    for fun <- [
          &loss(LinAlg.eigh(symmetric(&1)[1..2])),
          &Nx.sum(elem(LinAlg.eigh(symmetric(Nx.sin(&1))), 0)),
          &loss(elem(LinAlg.eigh(symmetric(&1)), 1)),
          &Nx.add(loss(LinAlg.eigh(symmetric(&1))), loss(LinAlg.eigh(definite(&1))))
        ] do
      assert_native_gradient(fun, random({3, 3, 3}, :f64), inspect(fun))
    end
  end

  test "real factors that go into complex arithmetic" do
    spectrum = &Nx.real(Nx.fft(&1))

    for {of_values, of_vectors} <- [{spectrum, spectrum}, {spectrum, & &1}, {& &1, spectrum}] do
      fun =
        &then(LinAlg.eigh(symmetric(&1)), fn {w, v} -> loss({of_values.(w), of_vectors.(v)}) end)

      a = random({3, 3}, :f64)
      assert count(:while, &grad(&1, fun), [a]) == 0
      assert_gradient(&fun.(Nx.real(&1)), a)
    end
  end

  test "equal eigenvalues have a gradient where their vectors do not count" do
    squares = &Nx.sum(Nx.pow(elem(LinAlg.eigh(&1), 0), 2))
    a = Nx.eye({1, 3, 3}, type: :f32)
    assert_within(compiled(&grad(&1, squares), [a]), times(a, 2), 1.0e-6)
  end

  defn in_branch(a, fun), do: if(Nx.sum(a) < 100, do: fun.(a), else: Nx.sum(a))

  defn descend(a, fun) do
    {a, _} = while {a, step = 0}, step < 2, do: {a - grad(a, fun) / 100, step + 1}
    a
  end

  test "inside cond and while" do
    a = random({3, 3}, :f64)

    for {name, fun} <- losses([:qr, :eigh, :thin_svd]) do
      assert_native_gradient(&in_branch(&1, fun), a, name)

      step = &Nx.subtract(&1, Nx.divide(compiled(fn a -> grad(a, fun) end, [&1]), 100))
      assert count(:while, &descend(&1, fun), [a]) == 1
      assert_within(compiled(&descend(&1, fun), [a]), step.(step.(a)), 1.0e-12, name)
    end
  end

  defn repeated(a, fun) do
    {a, _} = while {a, step = 0}, step < 2, do: {Nx.sin(a + fun.(a)), step + 1}
    Nx.sum(a)
  end

  test "through a while" do
    a = random({3, 3}, :f64)
    plain = count(:while, &grad(&1, fn a -> repeated(a, fn b -> loss(b) end) end), [a])

    for {name, fun} <- losses([:qr, :eigh, :thin_svd, :lu, :invert]) do
      assert count(:while, &grad(&1, fn a -> repeated(a, fun) end), [a]) == plain, "#{name}"
      assert_gradient(&repeated(&1, fun), a, name)
    end
  end

  @tag :host_only
  test "a third derivative runs the body, and the factors take its signs" do
    fun = &then(LinAlg.eigh(symmetric(&1)), fn {w, v} -> loss({w, Nx.pow(v, 2)}) end)
    assert_gradient(derivative(derivative(fun)), random({2, 2}, :f64, 2))
  end

  test "second derivatives keep the digits of f64" do
    a = random({3, 3}, :f64)

    for {name, fun} <- losses([:eigh, :cholesky]) do
      # The Hessian is symmetric, which a rounding to f32 on the way would spoil.
      [x, y] = for seed <- 1..2, do: random({3, 3}, :f64, seed)
      along = fn d -> &Nx.sum(Nx.multiply(grad(&1, fun), d)) end
      form = &Nx.sum(Nx.multiply(grad(&1, along.(&2)), &3))
      assert_within(compiled(form, [a, x, y]), compiled(form, [a, y, x]), 1.0e-11, name)
    end
  end

  # Each loss is half the squared norm of `a`, rebuilt from its factors.
  defp rebuilders do
    columns = &Nx.multiply(&1, Nx.new_axis(&2, -2))

    [
      qr: &then(LinAlg.qr(&1), fn {q, r} -> product(q, r) end),
      eigh: &then(LinAlg.eigh(&1), fn {w, v} -> product(columns.(v, w), LinAlg.adjoint(v)) end),
      svd: &then(LinAlg.svd(&1), fn {u, s, vt} -> product(columns.(u, s), vt) end),
      thin_svd:
        &then(LinAlg.svd(&1, full_matrices?: false), fn {u, s, vt} ->
          product(columns.(u, s), vt)
        end)
    ]
  end

  defp half_square(a), do: Nx.divide(Nx.sum(Nx.pow(a, 2)), 2)

  test "gradients of small and large matrices" do
    for {name, rebuild} <- rebuilders(), scale <- [1.0e-12, 1.0e12] do
      a = times(definite(random({3, 3}, :f32)), scale)
      found = compiled(&grad(&1, fn a -> half_square(rebuild.(a)) end), [a])
      assert_within(found, a, 1.0e-4, name)
    end
  end

  test "with no compiler, factors are right at any scale" do
    for {name, rebuild} <- rebuilders(), scale <- [1.0e-30, 1.0e-5, 1.0e30] do
      a = times(definite(random({3, 3}, :f32)), scale)
      assert_within(evaluated(rebuild, [a]), a, 1.0e-5, name)
    end
  end

  # The evaluator differentiates the default body op by op, which is good to about three digits.
  @tag :host_only
  test "with no compiler, signs and ties follow the body that the gradient runs" do
    for {name, rebuild} <- Keyword.delete(rebuilders(), :eigh), seed <- 1..3 do
      a = random({3, 3}, :f32, seed)
      found = evaluated(&grad(&1, fn a -> half_square(rebuild.(a)) end), [a])
      assert_within(found, a, 1.0e-2, name)
    end

    complex = Nx.complex(random({3, 2}, :f32), random({3, 2}, :f32, 1))
    body = Rexla.Case.reference(&LinAlg.qr/1, [Nx.backend_copy(complex, Nx.BinaryBackend)])
    assert_within(evaluated(&LinAlg.qr/1, [complex]), body, 1.0e-3)

    for a <- [
          symmetric(random({4, 4}, :f32)),
          Nx.f32([[0, 1], [1, 0]]),
          Nx.f32([[-1, 0], [0, 1]])
        ] do
      body = Rexla.Case.reference(&LinAlg.eigh/1, [Nx.backend_copy(a, Nx.BinaryBackend)])
      assert_within(evaluated(&LinAlg.eigh/1, [a]), body, 1.0e-3)
    end
  end
end
