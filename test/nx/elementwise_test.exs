defmodule Rexla.ElementwiseTest do
  use Rexla.Case, async: true

  defp each(ops), do: &List.to_tuple(for op <- ops, do: apply(Nx, op, [&1]))
  defp pairwise(ops), do: &List.to_tuple(for op <- ops, do: apply(Nx, op, [&1, &2]))

  @arithmetic [:add, :subtract, :multiply, :min, :max]
  @comparisons [:equal, :not_equal, :less, :less_equal, :greater, :greater_equal]
  @logical [:logical_and, :logical_or, :logical_xor]
  @functions ~w(sqrt rsqrt cbrt exp expm1 log log1p sigmoid sin cos tan asin acos atan sinh cosh
                tanh asinh atanh erf erfc)a

  for type <- Rexla.Case.integer_types() ++ Rexla.Case.float_types() do
    test "arithmetic, comparisons and logic on #{type}" do
      {a, b} = {sample({3, 1, 7}, unquote(type)), sample({5, 1}, unquote(type), 1)}
      assert_agrees(pairwise(@arithmetic ++ @comparisons ++ @logical), [a, b])

      assert_agrees(each(~w(negate abs sign floor ceil round is_nan is_infinity logical_not)a), [
        a
      ])

      assert_agrees(pairwise([:divide, :remainder]), [a, plain([[3], [5]], unquote(type))])
    end
  end

  for type <- Rexla.Case.integer_types() do
    test "bits, quotients and powers of #{type}" do
      {a, b} = {sample({19}, unquote(type)), plain([[1], [2], [5]], unquote(type))}
      ops = ~w(bitwise_and bitwise_or bitwise_xor left_shift right_shift quotient pow)a
      assert_agrees(pairwise(ops), [a, b])
      assert_agrees(each(~w(bitwise_not population_count count_leading_zeros)a), [a])
    end
  end

  for type <- Rexla.Case.float_types() do
    test "functions of #{type}" do
      a = plain([0.125, 0.25, 0.5, 0.75, 0.875], unquote(type))
      assert_agrees(each(@functions), [a])
      assert_agrees(&Nx.acosh/1, [plain([1.0, 1.5, 40.0], unquote(type))])
      assert_agrees(pairwise([:pow, :atan2]), [a, plain([[-1.5], [2.0]], unquote(type))])
    end
  end

  test "erf_inv, which the reference only approximates" do
    expected = plain([0.4769362762044699, -1.1630871536766743], :f64)
    assert_gives(&Nx.erf_inv/1, [plain([0.5, -0.9], :f64)], expected)
  end

  test "integers become floats for functions" do
    assert_agrees(each([:sqrt, :exp, :real, :imag]), [plain([1, 4, 9], :u8)])
  end

  test "operands of two types are computed in the merged one" do
    for {left, right} <- [u8: :s8, u32: :s16, s64: :f16, bf16: :f16, f32: :f64, u8: :f32] do
      args = [sample({9}, left), sample({9}, right, 1)]
      assert_agrees(pairwise(@arithmetic ++ @logical), args)
    end

    assert_agrees(&{Nx.add(&1, -1), Nx.multiply(0.5, &1), Nx.add(&1, 300)}, [plain([0, 255], :u8)])
  end

  test "comparisons across types compare the numbers themselves" do
    for {{left, left_type}, {right, right_type}} <- [
          {{[0, 1, 2 ** 63, 2 ** 64 - 1], :u64}, {[-(2 ** 63), -1, 0, 1], :s64}},
          {{[-1, 0, 127], :s8}, {[0, 127, 2 ** 64 - 1], :u64}},
          {{[0, 2 ** 32 - 1], :u32}, {[-1, 0], :s32}},
          {{[255, 128], :u8}, {[-1, -128], :s8}},
          {{[2 ** 24 + 1, 2 ** 24], :s32}, {[16_777_216.0], :f32}},
          {{[257, 256], :u16}, {[256.0], :bf16}},
          {{[2.0 ** 20, 1.0], :bf16}, {[:infinity, 1.0], :f16}}
        ] do
      args = [Nx.new_axis(plain(left, left_type), 1), plain(right, right_type)]
      assert_agrees(pairwise(@comparisons), args)
    end

    assert_agrees(&{Nx.greater(&1, -1), Nx.less(&1, 256), Nx.equal(&1, 255)}, [
      plain([0, 255], :u8)
    ])

    assert_agrees(&{Nx.equal(&1, 2049), Nx.equal(&1, 2048)}, [plain([2048.0], :f16)])
  end

  test "comparing floats with a small integer constant stays in their type" do
    assert [%{text: text}] = Rexla.explain(&Nx.greater(&1, 0), [Nx.template({9}, :f32)]).kernels
    refute text =~ "f64"
  end

  test "select takes any non-zero as true" do
    for predicate <- [plain([0, 256, -1], :s32), plain([0.0, 0.5, :nan]), plain([0, 2, 1], :u8)] do
      assert_agrees(&Nx.select/3, [predicate, plain([1, 2, 3], :u8), plain(-0.5)])
    end

    assert_agrees(&Nx.select/3, [plain(1), sample({2, 1}, :s8), sample({3}, :s16)])
  end

  test "clip, as_type and bitcast" do
    assert_agrees(&Nx.clip/3, [sample({11}, :s8), plain(-1.5), plain(2, :u8)])
    casts = &List.to_tuple(for type <- integer_types() ++ float_types(), do: Nx.as_type(&1, type))
    assert_agrees(casts, [plain([0.0, 1.75, 100.0])])
    assert_agrees(casts, [plain([0, -3, 120], :s16)])
    assert_agrees(&Nx.add(Nx.bitcast(&1, :u32), 1), [sample({5}, :f32)])
  end

  test "a result is as large as Nx says, whatever it has folded away" do
    assert_agrees(&Nx.multiply(&1, Nx.divide(Nx.broadcast(1.0, {2, 2}), &1)), [plain([2.0, 4.0])])
  end

  test "32-bit quotients and remainders are exact on both sides of a large multiple" do
    for {type, top} <- [s32: 2 ** 31 - 1, u32: 2 ** 32 - 1] do
      pairs =
        for y <- [1, 3, 7, 641, 65_537, 2 ** 24 + 1, div(top, 2), top - 1, top],
            x <- [top, top - rem(top, y), top - rem(top, y) - 1],
            sign <- if(type == :s32, do: [1, -1], else: [1]),
            do: {sign * x, y}

      args = pairs |> Enum.unzip() |> Tuple.to_list() |> Enum.map(&plain(&1, type))
      assert_gives(&Nx.quotient/2, args, plain(for({x, y} <- pairs, do: div(x, y)), type))
      assert_gives(&Nx.remainder/2, args, plain(for({x, y} <- pairs, do: rem(x, y)), type))
    end
  end
end
