defmodule Rexla.RegionsTest do
  use Rexla.Case, async: true
  import Nx.Defn
  alias Nx.Defn.Composite

  defn moving_average(x) do
    {out, _, _} =
      while {out = x, mean = 0.0, x}, i <- 0..(Nx.size(x) - 1) do
        mean = 0.75 * mean + 0.25 * x[i]
        {Nx.put_slice(out, [i], Nx.new_axis(mean, 0)), mean, x}
      end

    out
  end

  defn insertion_sort(x) do
    while x, i <- 1..(Nx.size(x) - 1) do
      key = x[i]

      {x, j, _} =
        while {x, j = i, key}, j > 0 and x[j - 1] > key do
          {Nx.indexed_put(x, Nx.new_axis(j, 0), x[j - 1]), j - 1, key}
        end

      Nx.put_slice(x, [j], Nx.new_axis(key, 0))
    end
  end

  defn swapping(a, b, n) do
    {a, b, _} = while {a, b, n}, n > 0, do: {b, if(rem(n, 3) == 0, do: a, else: a + b), n - 1}
    {a, b}
  end

  defn guarded(p, n) do
    {p, _} =
      while {p, n}, i <- 1..(Nx.axis_size(p, 0) - 1) do
        row = Nx.new_axis(p[i - 1] + 1, 0)
        p = Nx.select(i < n, Nx.put_slice(p, [i, 0], row), p)
        corner = Nx.stack([i, 1])
        p = Nx.select(rem(i, 3) == 0, p, Nx.indexed_add(p, corner, 10))
        p = Nx.select(i > 7, Nx.put_slice(p, [0, 0], row), Nx.put_slice(p, [1, 0], -row))
        {p, n}
      end

    p
  end

  defn orbit(c, phases) do
    {z, log, _, _} =
      while {z = c, log = phases, c, phases}, i <- 0..11 do
        z = Nx.select(Nx.abs(z) < 2, z * z + c, z) * phases[i]
        {z, Nx.put_slice(log, [i], z[0..0]), c, phases}
      end

    {z, log}
  end

  defn walk(key) do
    {x, _} =
      while {x = Nx.broadcast(0, {5}), key}, _ <- 1..12 do
        {step, key} = Nx.Random.randint(key, -3, 4, shape: {5})
        {x + step, key}
      end

    x
  end

  defn thin_product(a, b), do: Nx.dot(Nx.sqrt(a + 1), b)

  defp check(fun, args) do
    plain = Enum.map(args, &Nx.backend_copy(&1, Nx.BinaryBackend))

    expected =
      Nx.with_default_backend(Nx.BinaryBackend, fn ->
        Nx.Defn.jit_apply(fun, plain, compiler: Nx.Defn.Evaluator)
      end)

    flatten = &Composite.flatten_list([&1])

    for {found, wanted} <- Enum.zip(flatten.(Rexla.jit_apply(fun, args)), flatten.(expected)) do
      assert Nx.to_number(Nx.all_close(found, wanted, rtol: 1.0e-4, atol: 1.0e-5)) == 1
    end

    Rexla.explain(fun, args)
  end

  defn factor_each(matrices, sides) do
    {solved, factors, _} =
      while {solved = sides, factors = matrices, sides}, i <- 0..(Nx.axis_size(sides, 0) - 1) do
        {x, l} = factor(factors[i], sides[i])

        {Nx.put_slice(solved, [i, 0], Nx.new_axis(x, 0)),
         Nx.put_slice(factors, [i, 0, 0], Nx.new_axis(l, 0)), sides}
      end

    {solved, factors}
  end

  defn(factor(a, b), do: {Nx.LinAlg.solve(a, b), Nx.LinAlg.cholesky(a)})

  defn regress(x, y) do
    while {w = 0 * x[0], x, y}, _ <- 1..40 do
      {w - Nx.dot(Nx.dot(x, w) - y, x) / 4096, x, y}
    end
  end

  defp scrambled(n), do: {n} |> Nx.iota() |> Nx.multiply(37) |> Nx.remainder(23)

  test "loops that index, nest, branch, swap or draw random numbers are each one region" do
    for {fun, args} <- [
          {&moving_average/1, [Nx.as_type(scrambled(50), :f32)]},
          {&insertion_sort/1, [scrambled(40)]},
          {&swapping/3, [scrambled(70), Nx.iota({70}), Nx.tensor(13)]},
          {&walk/1, [Nx.Random.key(3)]}
        ] do
      assert [%{skeleton: "region"}] = check(fun, args).regions
    end
  end

  @tag :host_only
  test "tiny factorisations in a loop are inlined, and keep the precision that they have alone" do
    for n <- [1, 2, 6] do
      # Hilbert's matrices, of which the largest would lose most digits in f32.
      hilbert =
        Nx.divide(
          1,
          Nx.add(
            Nx.add(Nx.iota({n, 1}), Nx.iota({n})),
            Nx.iota({40, 1, 1}) |> Nx.remainder(2) |> Nx.add(1)
          )
        )

      args = [hilbert, Nx.cos(Nx.iota({40, n}))]
      explanation = Rexla.explain(&factor_each/2, args)

      assert {length(explanation.regions),
              Enum.filter(explanation.kernels, &(&1.skeleton == "routine"))} == {1, []}

      {solved, factors} = Rexla.jit_apply(&factor_each/2, args)
      {x, l} = Rexla.jit_apply(&factor/2, args)
      assert Nx.to_number(Nx.all_close(solved, x, rtol: 1.0e-4)) == 1
      assert Nx.to_number(Nx.all_close(factors, l, rtol: 1.0e-6, atol: 0)) == 1
    end
  end

  @tag :host_only
  test "a tall matrix that a loop multiplies by vectors is transposed once" do
    {x, y} = {Nx.sin(Nx.iota({300, 7})), Nx.cos(Nx.iota({300}))}
    kernels = Rexla.explain(&regress/2, [x, y]).kernels

    assert [%{launches_in_loops: 0}] =
             Enum.filter(kernels, &(&1.results == [{{:f, 32}, {7, 300}}]))

    step = fn _, w -> Nx.subtract(w, Nx.divide(Nx.dot(Nx.subtract(Nx.dot(x, w), y), x), 4096)) end
    {w, same, _} = Rexla.jit_apply(&regress/2, [x, y])

    assert Nx.to_number(
             Nx.all_close(w, Enum.reduce(1..40, Nx.multiply(x[0], 0), step), atol: 1.0e-7)
           ) == 1

    assert Nx.to_binary(same) == Nx.to_binary(x)
  end

  test "a guarded update stays in place" do
    explanation = check(&guarded/2, [Nx.iota({12, 40}), Nx.tensor(9)])
    assert explanation.bytes_copied_in_loops == 0

    for kernel <- explanation.kernels, kernel.launches_in_loops > 0 do
      assert kernel.bytes_written <= 2 * 40 * 4
    end
  end

  test "complex state is right whether it is computed, updated in place or passed through" do
    c = Nx.complex(Nx.divide(scrambled(12), 40), Nx.divide(Nx.iota({12}), -30))
    check(&orbit/2, [c, Nx.exp(Nx.complex(0, Nx.divide(Nx.iota({12}), 9)))])
  end

  test "a large factor of a thin product is computed where it is used" do
    args = [Nx.template({1100, 1000}, :f32), Nx.template({1000, 5}, :f32)]
    assert [%{skeleton: "contract"}] = Rexla.explain(&thin_product/2, args).kernels
  end

  @tag :host_only
  test "such a product has the value of one whose factor is stored" do
    {a, b} = {Nx.remainder(Nx.iota({1100, 1000}, type: :f32), 7), Nx.iota({1000, 5}, type: :f32)}
    {found, wanted} = {Rexla.jit_apply(&thin_product/2, [a, b]), Nx.dot(Nx.sqrt(Nx.add(a, 1)), b)}
    assert Nx.to_number(Nx.all_close(found, wanted, rtol: 1.0e-5)) == 1
  end

  test "a profile shows a region as one row" do
    profile = Rexla.profile(&moving_average/1, [Nx.iota({50}, type: :f32)], runs: 1)
    assert [%{runs: 1, ops: ops}] = Enum.filter(profile.kernels, &(&1.skeleton == "region"))
    assert "update_slice" in ops
  end
end
