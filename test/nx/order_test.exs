defmodule Rexla.OrderTest do
  # Sorts and running reductions.
  use Rexla.Case, async: true

  defp sorts(a, opts), do: {Nx.sort(a, opts), Nx.argsort(a, [stable: true] ++ opts)}

  test "sort and argsort are stable, along any axis and in both directions" do
    for {axis, direction} <- [{0, :desc}, {1, :asc}, {2, :desc}] do
      assert_agrees(&sorts(&1, axis: axis, direction: direction), [sample({3, 33, 4}, :f32)])
    end

    assert_agrees(&Nx.argsort(&1, type: :u8), [Nx.vectorize(sample({2, 5}, :s32), :x)])
  end

  test "each kind of type keeps its order, to the ends of its range" do
    for type <- [:s4, :s8, :s64, :u2, :u32, :u64, :f8, :f8_e4m3fn, :f16, :bf16, :f64] do
      ends = reference(&{Nx.Constants.min_finite(&1), Nx.Constants.max_finite(&1)}, [type])
      [low, high] = ends |> Tuple.to_list() |> Enum.map(&Nx.to_number/1)
      assert_agrees(&sorts(&1, []), [plain([1, high, 0, low, 1], type)])
    end
  end

  test "NaN of either sign is greatest, and the zeros are equal" do
    bits = [0xFFC00000, 0, 0xFF800000, 0x80000000, 0x7F800000, 0, 0x7FC00001, 0x80000001]
    a = reference(&Nx.bitcast(&1, :f32), [plain(bits, :u32)])
    assert_gives(&Nx.argsort/1, [a], plain([2, 7, 1, 3, 5, 4, 0, 6]))
    assert_gives(&Nx.argsort(&1, direction: :desc), [a], plain([0, 6, 4, 1, 3, 5, 7, 2]))
    sorted = for at <- [2, 7, 1, 3, 5, 4, 0, 6], do: Enum.at(bits, at)
    assert_gives(&Nx.bitcast(Nx.sort(&1), :u32), [a], plain(sorted, :u32))
  end

  test "a short leading axis sorts with no routine, and as a last axis does" do
    bits = [0xFFC00000, 0, 0xFF800000, 0x80000000, 0x7F800000, 0x3F800000, 0x7FC00001]

    for length <- [1, 2, 5, 8], direction <- [:asc, :desc] do
      rows = for i <- 1..length, do: for(j <- 1..19, do: Enum.at(bits, rem(i * j + div(j, 7), 7)))

      along = fn a, axis ->
        {sorted, positions} = sorts(Nx.bitcast(a, :f32), axis: axis, direction: direction)
        Nx.stack([Nx.bitcast(sorted, :s32), positions])
      end

      a = plain(rows, :u32)
      expected = a |> Nx.transpose() |> then(&Rexla.jit_apply(fn a -> along.(a, 1) end, [&1]))
      expected = expected |> Nx.transpose(axes: [0, 2, 1]) |> Nx.backend_copy(Nx.BinaryBackend)
      assert_gives(&along.(&1, 0), [a], expected)
      refute Enum.any?(Rexla.explain(&along.(&1, 0), [a]).kernels, &(&1.skeleton == "routine"))
    end

    for type <- [:s4, :u64, :bf16, :f8],
        do: assert_agrees(&sorts(&1, axis: 1), [sample({2, 3, 16}, type)])
  end

  test "top_k takes the first of equal values" do
    for k <- [1, 4], do: assert_agrees(&Nx.top_k(&1, k: k), [sample({2, 31}, :bf16)])
  end

  test "explain lists a routine that the device has, once for both results" do
    %{kernels: kernels} = Rexla.explain(&Nx.top_k(&1, k: 2), [sample({9}, :f32)], client: :host)

    assert [%{ops: ["rank_keys"], launches: 1}] =
             Enum.filter(kernels, &(&1.skeleton == "routine"))
  end

  test "cumulative ops, along any axis and in reverse" do
    for {op, type, opts} <- [
          {:cumulative_sum, :f32, [axis: 1]},
          {:cumulative_sum, :u8, [axis: 1, reverse: true]},
          {:cumulative_product, :s64, [axis: 0, reverse: true]},
          {:cumulative_min, :f16, [axis: 2]},
          {:cumulative_max, :s8, [axis: 1, reverse: true]}
        ] do
      assert_agrees(&apply(Nx, op, [&1, opts]), [sample({3, 65, 2}, type)])
    end

    assert_agrees(&{Nx.cumulative_sum(&1), Nx.cumulative_product(&1)}, [complex_sample({5}, :c64)])

    assert_gives(&Nx.cumulative_max/1, [plain([1.0, :nan, 2.0])], plain([1.0, :nan, :nan]))
  end

  test "a narrow running sum rounds each result once" do
    ones = plain([256 | List.duplicate(1, 8)], :bf16)
    sums = Nx.backend_copy(ones, Rexla.Backend) |> Nx.cumulative_sum() |> Nx.to_flat_list()
    assert sums == [256, 256, 258, 260, 260, 260, 262, 264, 264]
  end

  test "gradients" do
    weighted = &Nx.sum(Nx.multiply(&1, Nx.iota(&1.shape)))
    a = plain([[0.5, -1.0, 2.0, 1.5], [3.0, 1.0, -2.0, 0.25]])

    for fun <- [&Nx.sort(&1, axis: 1), &elem(Nx.top_k(&1, k: 2), 0), &Nx.cumulative_product/1] do
      assert_agrees(&Nx.Defn.grad(&1, fn a -> weighted.(fun.(a)) end), [a])
    end
  end
end
