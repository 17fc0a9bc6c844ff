defmodule Rexla.ScatterTest do
  use Rexla.Case, async: true

  defp both(a, indices, updates, opts \\ []),
    do: {Nx.indexed_add(a, indices, updates, opts), Nx.indexed_put(a, indices, updates, opts)}

  test "elements and slices, along any axes, with duplicates" do
    a = sample({3, 4, 2}, :f32)
    assert_agrees(&both/3, [a, plain([[2, 3, 1], [0, 1, 0], [2, 3, 1]]), sample({3}, :s8)])
    assert_agrees(&both/3, [a, plain([[2], [0], [2]], :u8), sample({3, 4, 2}, :f32, 1)])

    updates = sample({3, 3}, :f32)
    indices = plain([[3, 1], [0, 0], [3, 1]], :s64)
    assert_agrees(&both(&1, &2, &3, axes: [1, 2]), [a, indices, updates])
  end

  test "narrow, wide and complex types" do
    for a <- [sample({4}, :bf16), sample({4}, :u64), plain([1, -2, 3, 0], :s4)] do
      assert_agrees(&both/3, [a, plain([[1], [3], [1], [0]]), a])
    end

    a = complex_sample({4}, :c128)
    assert_agrees(&both/3, [a, plain([[1], [3], [1], [0]]), a])
  end

  test "a few additions to a large narrow tensor are summed wide, and convert nothing else" do
    a = Nx.broadcast(plain(256, :bf16), {400, 2})
    indices = plain([[7], [400], [7], [199], [-1], [7], [7]])
    updates = Nx.broadcast(plain([[1], [64], [1], [-6], [64], [1], [1]], :bf16), {7, 2})

    # Rounded after each addition, 256 + 1 would stay 256.
    expected = Nx.indexed_put(a, plain([[7], [199]]), plain([[260, 260], [250, 250]], :bf16))
    assert_gives(&Nx.indexed_add/3, [a, indices, updates], expected)

    %{kernels: kernels} = Rexla.explain(&Nx.indexed_add/3, [a, indices, updates])
    assert Enum.max(Enum.map(kernels, & &1.bytes_written)) <= 400 * 2 * 2
  end

  test "only a bin that gets nothing keeps a negative zero" do
    args = [plain([-0.0, -0.0, -0.0]), plain([[1], [2], [2]]), plain([0.0, 1.0, -1.0])]

    assert_gives(
      &Nx.bitcast(Nx.indexed_add(&1, &2, &3), :u32),
      args,
      plain([2 ** 31, 0, 0], :u32)
    )
  end

  test "vectorized, and with updates that cover part of a row" do
    indices = Nx.vectorize(plain([[[0], [2]], [[1], [1]]]), :x)
    assert_agrees(&both/3, [sample({3}, :s32), indices, plain([10, 20])])

    # The reference misplaces the slices of a vectorized update.
    added = Nx.vectorize(plain([[[11, 21], [1, 1], [31, 41]], [[1, 1], [41, 61], [1, 1]]]), :x)
    args = [plain([[1, 1], [1, 1], [1, 1]]), indices, plain([[10, 20], [30, 40]])]
    assert_gives(&Nx.indexed_add/3, args, added)

    args = [plain([[1, 2, 3], [4, 5, 6]]), plain([[1]]), plain([[10, 20]])]
    expected = {plain([[1, 2, 3], [14, 25, 6]]), plain([[1, 2, 3], [10, 20, 6]])}
    assert_gives(&both/3, args, expected)
  end

  test "an update with any coordinate out of range is dropped" do
    a = plain([[0, 0], [0, 0]])
    kept = {plain([[0, 0], [0, 4]]), plain([[0, 0], [0, 4]])}

    for indices <- [
          plain([[0, 2], [1, -1], [-(2 ** 63), 0], [1, 1]], :s64),
          plain([[2 ** 63, 1], [1, 2 ** 64 - 1], [2 ** 32, 0], [1, 1]], :u64)
        ] do
      assert_gives(&both/3, [a, indices, plain([1, 2, 3, 4])], kept)
    end
  end

  test "take and take_along_axis clamp" do
    a = plain([[1, 2, 3], [4, 5, 6]])

    for {far, type, rows} <- [
          {[2 ** 64 - 1, 2 ** 32], :u64, [[3, 3], [6, 6]]},
          {[2 ** 32 - 1, 1], :u32, [[3, 2], [6, 5]]},
          {[-(2 ** 40), 2 ** 40], :s64, [[1, 3], [4, 6]]},
          {[-1, 1], :s2, [[1, 2], [4, 5]]}
        ] do
      assert_gives(&Nx.take(&1, &2, axis: 1), [a, plain(far, type)], plain(rows))

      assert_gives(
        &Nx.take_along_axis(&1, &2, axis: 1),
        [a, plain([far, far], type)],
        plain(rows)
      )
    end
  end

  test "window scatters, with ties and overlaps" do
    for op <- [:window_scatter_max, :window_scatter_min] do
      args = [sample({5, 6}, :s32), sample({2, 4}, :f32), plain(1)]
      assert_agrees(&apply(Nx, op, [&1, &2, &3, {2, 3}, [strides: [2, 1]]]), args)
    end

    args = [plain([1.0, :nan, 2.0, 2.0]), plain([10, 20])]
    assert_gives(&Nx.window_scatter_max(&1, &2, 0, {2}, strides: 2), args, plain([0, 10, 0, 20]))
  end

  test "gradients" do
    for fun <- [
          &Nx.window_max(&1, {2, 2}),
          &Nx.take(&1, Nx.tensor([2, 0, 2]), axis: 1),
          &Nx.take_along_axis(&1, Nx.tensor([[1, 1, 0, 2]])),
          &Nx.indexed_put(&1, Nx.tensor([[0]]), &1[1..1])
        ] do
      assert_agrees(&Nx.Defn.grad(&1, fn a -> Nx.sum(Nx.pow(fun.(a), 2)) end), [
        sample({3, 4}, :f32)
      ])
    end
  end
end
