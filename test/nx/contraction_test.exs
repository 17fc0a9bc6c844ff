defmodule Rexla.ContractionTest do
  use Rexla.Case, async: true

  @tag :every_profile
  test "a dot of two vectors" do
    assert Nx.to_number(Nx.dot(Nx.tensor([1.0, 2.0]), Nx.tensor([2.0, 3.0]))) == 8.0
  end

  for type <- [:u8, :s16, :s64, :f16, :bf16, :f32, :f64] do
    test "reductions of #{type}" do
      for opts <- [[], [axes: [1]], [axes: [2, 0], keep_axes: true]] do
        ops = [:sum, :reduce_max, :reduce_min, :all, :any]
        fun = &List.to_tuple(for op <- ops, do: apply(Nx, op, [&1, opts]))
        assert_agrees(fun, [sample({3, 5, 2}, unquote(type))])
      end

      assert_agrees(&Nx.product(&1, axes: [1]), [sample({9, 2}, unquote(type))])
    end

    test "argmax and argmin of #{type}" do
      fun = fn a ->
        {Nx.argmax(a), Nx.argmin(a, tie_break: :high), Nx.argmin(a, axis: 0, type: :u8),
         Nx.argmax(a, axis: 1, tie_break: :high, keep_axis: true)}
      end

      assert_agrees(fun, [sample({3, 37}, unquote(type))])
    end

    test "products of #{type}" do
      fun = &{Nx.dot(&1, &2), Nx.dot(&1, [2], [0], &1, [2], [0]), Nx.outer(&2[0], &2[1])}
      assert_agrees(fun, [sample({2, 3, 5}, unquote(type)), sample({5, 7}, unquote(type), 1)])
    end
  end

  test "argmax over a whole vectorized matrix keeps its axes" do
    a = Nx.vectorize(plain([[[1, 2], [9, 4]], [[1, 9], [3, 4]]]), :x)
    assert_gives(&Nx.argmax(&1, keep_axis: true), [a], Nx.vectorize(plain([[[2]], [[1]]]), :x))
  end

  test "reductions of a scalar" do
    assert_agrees(&{Nx.sum(&1), Nx.all(&1), Nx.argmax(&1), Nx.reduce_max(&1)}, [plain(3, :s8)])
  end

  test "sums of small integers widen, and long sums of narrow floats do not stall" do
    assert_agrees(&Nx.sum/1, [plain(List.duplicate(255, 300), :u8)])
    assert_gives(&Nx.sum/1, [plain(List.duplicate(1.0, 4096), :bf16)], plain(4096.0, :bf16))
  end

  test "products of mixed types and odd sizes" do
    assert_agrees(&Nx.dot/2, [sample({17, 33}, :s8), sample({33, 19}, :f32)])
    assert_agrees(&Nx.dot/2, [sample({1, 65}, :f16), sample({65}, :f64)])
  end

  test "windows" do
    for type <- [:u8, :s32, :f32],
        opts <- [
          [],
          [padding: :same, strides: [1, 2]],
          [padding: [{2, 0}, {1, 1}], window_dilations: [1, 2]]
        ] do
      ops = [:window_sum, :window_max, :window_min, :window_product]
      fun = &List.to_tuple(for op <- ops, do: apply(Nx, op, [&1, {2, 2}, opts]))
      assert_agrees(fun, [sample({4, 7}, type)])
    end
  end

  for {input, kernel, opts} <- [
        {{2, 3, 9}, {4, 3, 2}, []},
        {{1, 2, 6, 5}, {3, 2, 3, 3}, [padding: :same, strides: [2, 1]]},
        {{1, 2, 4, 5}, {2, 2, 2, 2}, [padding: [{2, -1}, {0, 1}], input_dilation: [2, 1]]},
        {{1, 1, 7, 7}, {2, 1, 2, 3}, [kernel_dilation: 2]},
        {{2, 4, 5}, {6, 2, 3}, [feature_group_size: 2]},
        {{2, 3, 5}, {4, 3, 2}, [batch_group_size: 2]},
        {{2, 5, 4, 3}, {2, 2, 3, 6},
         [
           input_permutation: [0, 3, 1, 2],
           kernel_permutation: [3, 2, 0, 1],
           output_permutation: [0, 3, 1, 2]
         ]}
      ] do
    test "conv of #{inspect(input)} with #{inspect(opts)}" do
      args = [
        sample(unquote(Macro.escape(input)), :f32),
        sample(unquote(Macro.escape(kernel)), :s8)
      ]

      assert_agrees(&Nx.conv(&1, &2, unquote(Macro.escape(opts))), args)
    end
  end

  test "blocks run through their default bodies" do
    fun = fn a ->
      {Nx.cumulative_sum(a, axis: 1), Nx.cumulative_max(a, reverse: true), Nx.all_close(a, a),
       Nx.LinAlg.determinant(a)}
    end

    assert_agrees(fun, [sample({3, 3}, :f32)])
  end
end
