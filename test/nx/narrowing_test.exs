defmodule Rexla.NarrowingTest do
  # Numbers that the type of their op cannot hold, although the result is in range.
  use Rexla.Case, async: true
  import Nx.Defn

  @many 70_000

  defp filled(number, shape, type), do: reference(&Nx.broadcast(&1, shape), [plain(number, type)])

  # The eager backend has stored a sum in its type before it is asked to divide it.
  defp assert_compiled(fun, args, expected),
    do: assert_close(Rexla.jit_apply(fun, args), expected)

  defp assert_same_bits(fun, args) do
    eager = apply(fun, Enum.map(args, &Nx.backend_copy(&1, Rexla.Backend)))
    assert Nx.to_binary(eager) == Nx.to_binary(Rexla.jit_apply(fun, args))
  end

  describe "an integer operand of a narrow float" do
    test "is the whole count of a mean, a variance and a window's mean" do
      assert_gives(&Nx.mean/1, [filled(0.5, {@many}, :f16)], plain(0.5, :f16))
      assert_gives(&Nx.window_mean(&1, {@many}), [filled(0.5, {@many}, :f16)], plain([0.5], :f16))

      signs = reference(&Nx.tile(&1, [div(@many, 2)]), [plain([-0.5, 0.5], :f16)])
      assert_gives(&Nx.variance/1, [signs], plain(0.25, :f16))

      assert_gives(&Nx.mean/1, [filled(0.5, {2 ** 16}, :f8)], plain(0.5, :f8))
    end

    test "is the whole weight of a weighted mean" do
      args = [plain([0.25, 0.5], :f16), plain([98_304, 32_768])]
      assert_gives(&Nx.weighted_mean/2, args, plain(0.3125, :f16))
    end

    test "is not rounded, in any arithmetic" do
      # 257 is not a bf16, and 2049 is not an f16.
      for {type, odd} <- [bf16: 257, f16: 2049] do
        args = [plain(odd - 1, type), plain(odd)]
        fun = &{Nx.subtract(&1, &2), Nx.subtract(odd, &1), Nx.remainder(&2, &1)}
        assert_gives(fun, args, {plain(-1, type), plain(1, type), plain(1, type)})
        assert_gives(&Nx.pow/2, [plain(-1, type), plain(odd)], plain(-1, type))
      end
    end

    test "is not rounded in products, scatters and solves" do
      {small, large} = {plain([0.25, 0.125], :f16), plain([100_000, -199_992])}
      assert_gives(&Nx.dot/2, [small, large], plain(1, :f16))

      conv = &Nx.conv(Nx.reshape(&1, {1, 1, 2}), Nx.reshape(&2, {1, 1, 2}))
      assert_gives(conv, [small, large], plain([[[1]]], :f16))

      args = [plain([1], :f16), plain([[0], [0]]), plain([100_000, -99_999])]
      assert_gives(&Nx.indexed_add/3, args, plain([2], :f16))

      args = [plain([[131_072]]), plain([32_768], :f16)]
      assert_gives(&Nx.LinAlg.triangular_solve/2, args, plain([0.25], :f16))
    end
  end

  test "a float that is written beside a narrow tensor may be out of its range" do
    a = plain([0.0, 1024.0], :f16)
    assert_gives(&Nx.divide(&1, 131_072.0), [a], plain([0.0, 2 ** -7], :f16))
    assert_gives(&Nx.multiply(&1, 2.0 ** -30), [a], plain([0.0, 2 ** -20], :f16))
    assert_gives(&Nx.multiply(&1, -1.0e9), [a], plain([0.0, :neg_infinity], :f16))
    assert_gives(&Nx.divide(&1, 65_536.0), [plain(256, :f8)], plain(2 ** -8, :f8))
  end

  test "arithmetic with any number has the same bits eager and fused" do
    for type <- [:f8, :f8_e4m3fn, :f16, :bf16],
        number <- [3, 2049, @many, 3_000_000_000, 0.1, 1.0e5, 1.0e-9] do
      fun = &Nx.stack([Nx.add(&1, number), Nx.multiply(number, &1), Nx.divide(&1, number)])
      assert_same_bits(fun, [sample({13}, type)])
    end
  end

  describe "a sum that is divided" do
    test "may overflow its type in a compiled function" do
      # Nx gives the mean of `f8_e4m3fn` another type than its sum.
      for {type, result} <- [f16: :f16, f8: :f8, f8_e4m3fn: :f32] do
        {a, mean} = {filled(256, {2, 300}, type), plain([[256], [256]], result)}
        assert_compiled(&Nx.mean(&1, axes: [1], keep_axes: true), [a], mean)
        assert_compiled(&Nx.window_mean(&1, {1, 300}), [a], mean)

        assert_compiled(
          &Nx.mean/1,
          [Nx.vectorize(a, :x)],
          Nx.vectorize(plain([256, 256], result), :x)
        )
      end
    end

    test "may overflow in a variance, a covariance and a weighted mean" do
      a = reference(&Nx.tile(&1, [50, 1]), [plain([[960], [1088]], :f16)])
      assert_compiled(&Nx.variance/1, [a], plain(4096, :f16))
      assert_compiled(&Nx.standard_deviation/1, [a], plain(64, :f16))
      assert_compiled(&Nx.covariance/1, [a], plain([[4096]], :f16))
      assert_compiled(&Nx.weighted_mean/2, [filled(2, {100, 1}, :f16), a], plain(2, :f16))
    end

    test "is otherwise rounded first, as it is eagerly" do
      a = reference(&Nx.add(&1, 100), [sample({40, 7}, :f16)])
      assert_same_bits(&Nx.mean(&1, axes: [1]), [a])
    end

    test "leaves the softmax of attention to be fused" do
      attention = fn q, k, v ->
        scores = q |> Nx.dot([1], k, [1]) |> Nx.divide(4)
        e = Nx.exp(Nx.subtract(scores, Nx.reduce_max(scores, axes: [1], keep_axes: true)))
        e |> Nx.divide(Nx.sum(e, axes: [1], keep_axes: true)) |> Nx.dot(v)
      end

      explanation = Rexla.explain(attention, List.duplicate(Nx.template({64, 16}, :f16), 3))
      assert [%{skeleton: "attention"}] = explanation.kernels
    end
  end

  test "the gradients of means" do
    count = 2 ** 17
    a = reference(&Nx.tile(&1, [div(count, 2)]), [plain([3.0, 5.0], :f16)])
    first_two = &Nx.as_type(Nx.Defn.grad(&1, &2)[0..1], :f32)

    for {fun, expected} <- [
          {&Nx.mean/1, [1, 1]},
          {&Nx.variance/1, [-2, 2]},
          {&Nx.weighted_mean(&1, Nx.broadcast(Nx.f16(2), &1)), [1, 1]}
        ] do
      assert_compiled(&first_two.(&1, fun), [a], plain(Enum.map(expected, &(&1 / count))))
    end
  end

  describe "an integer that is too large for s32" do
    test "keeps its value in arithmetic" do
      assert_gives(&Nx.divide(&1, 2_500_000_000), [plain(5.0e9)], plain(2.0))
      assert_gives(&Nx.multiply(&1, 10 ** 30), [plain(2.0, :f64)], plain(2.0e30, :f64))

      assert_gives(
        &Nx.add(&1, 2 ** 32),
        [plain([Complex.new(0, 1)])],
        plain([Complex.new(2 ** 32, 1)])
      )

      assert_gives(&Nx.add(&1, 2 ** 63), [plain(1, :u64)], plain(2 ** 63 + 1, :u64))
      assert_gives(&Nx.quotient(&1, -(2 ** 32)), [plain(2 ** 34, :s64)], plain(-4, :s64))
      assert_gives(&Nx.bitwise_and(&1, 0xFFFFFFFF), [plain(-1, :s64)], plain(2 ** 32 - 1, :s64))

      assert_gives(
        fn -> Nx.add(Nx.iota({2}), 2 ** 32) end,
        [],
        plain([2 ** 32, 2 ** 32 + 1], :s64)
      )

      a = Nx.vectorize(plain([5.0e9, 1.0e10]), :x)
      assert_gives(&Nx.divide(&1, 2_500_000_000), [a], Nx.vectorize(plain([2.0, 4.0]), :x))
    end

    test "keeps it in comparisons, tests and limits" do
      for type <- [:s32, :u8, :s64, :u64, :f16, :f32],
          large <- [2 ** 31, 2 ** 32, 2 ** 63, 2 ** 70] do
        fun = &Nx.stack([Nx.less(&1, large), Nx.greater(&1, -large - 1), Nx.equal(&1, large)])
        assert_gives(fun, [plain(0, type)], plain([1, 1, 0], :u8))
      end

      a = plain([-7, 7])
      assert_gives(&Nx.logical_and(&1, 2 ** 32), [a], plain([1, 1], :u8))
      assert_gives(&Nx.clip(&1, -(2 ** 32), 2 ** 32), [a], a)
      assert_gives(&Nx.max(&1, 2 ** 32), [a], plain([2 ** 32, 2 ** 32], :s64))
    end

    test "keeps it where it is selected, is padding or starts a reduction" do
      a = plain([1], :s64)
      assert_gives(&Nx.select(Nx.less(&1, 0), &1, 2 ** 32), [a], plain([2 ** 32], :s64))
      assert_gives(&Nx.pad(&1, 2 ** 32, [{0, 1, 0}]), [a], plain([1, 2 ** 32], :s64))

      assert_gives(
        &Nx.reduce(&1, 2 ** 32, fn x, y -> Nx.add(x, y) end),
        [a],
        plain(2 ** 32 + 1, :s64)
      )
    end

    test "is a start or an index that clamps to the end" do
      {a, zero} = {plain([[1, 2, 3]]), plain(0)}

      for large <- [2 ** 31, 2 ** 32, 2 ** 62] do
        assert_gives(&Nx.slice(&1, [0, large], [1, 1]), [a], plain([[3]]))
        assert_gives(&Nx.put_slice(&1, [0, large], Nx.tensor([[9]])), [a], plain([[1, 2, 9]]))
        assert_gives(&Nx.slice(&1, [&2, large], [1, 1]), [a, zero], plain([[3]]))
        assert_gives(&Nx.take(&1, large, axis: 1), [a], plain([3]))
      end
    end

    test "is the exact start of a slice, and the limit of a loop" do
      # The tensor is never stored.
      start = 2 ** 32 + 5
      fun = fn -> Nx.slice(Nx.iota({2 ** 33}, type: :s64), [start], [2]) end
      assert_compiled(fun, [], plain([start, start + 1], :s64))
      assert_gives(&count_up/1, [plain(2 ** 32 - 3, :s64)], plain(2 ** 32 + 2, :s64))
    end
  end

  defn count_up(i) do
    while i, i < 4_294_967_298, do: i + 1
  end
end
