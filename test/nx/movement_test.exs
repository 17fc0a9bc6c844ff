defmodule Rexla.MovementTest do
  use Rexla.Case, async: true

  for type <- [:u8, :bf16, :f32, :s64] do
    test "layout ops on #{type}" do
      fun = fn a ->
        {Nx.transpose(a), Nx.transpose(a, axes: [2, 0, 1, 3]), Nx.reverse(a, axes: [0, 3]),
         Nx.squeeze(a), Nx.reshape(a, {7, 15}), Nx.tile(a, [2, 1, 1]),
         Nx.broadcast(a, {3, 2, 4, 5, 7}, axes: [0, 2, 3, 4])}
      end

      assert_agrees(fun, [sample({3, 1, 5, 7}, unquote(type))])
    end

    test "slices and gathers of #{type}" do
      fun = fn a, at ->
        {Nx.slice(a, [1, 2], [3, 5], strides: [2, 3]), Nx.slice(a, [9, -9], [2, 2]), a[2][1..3],
         Nx.put_slice(a, [4, 1], a[[0..1, 0..2]]), Nx.gather(a, at), Nx.take(a, at, axis: 1),
         Nx.gather(a, Nx.new_axis(at, 2), axes: [1]), Nx.take_along_axis(a[0..2], at, axis: 1)}
      end

      assert_agrees(fun, [sample({5, 7}, unquote(type)), plain([[4, 0], [1, 3], [2, 2]], :u16)])
    end
  end

  test "one broadcast after another" do
    assert_agrees(&(&1 |> Nx.broadcast({2, 3}) |> Nx.broadcast({4, 2, 3})), [sample({3}, :s32)])
  end

  test "a vectorized tensor broadcasts along given axes" do
    a = Nx.vectorize(plain([[1, 2], [3, 4]]), :x)
    expected = Nx.vectorize(plain([[[1, 1], [2, 2]], [[3, 3], [4, 4]]]), :x)
    assert_gives(&Nx.broadcast(&1, {2, 2}, axes: [0]), [a], expected)
  end

  test "iota, eye and constants" do
    fun = fn ->
      {Nx.iota({}), Nx.iota({2, 3}), Nx.iota({2, 3, 2}, axis: 1, type: :bf16), Nx.eye({2, 3, 4}),
       Nx.broadcast(Nx.u64(2 ** 64 - 1), {3}), Nx.Constants.neg_infinity(:f16),
       Nx.f64([1.5, 2.5])}
    end

    assert_agrees(fun, [])
  end

  test "pad, with negative edges, interior padding and a wider filler" do
    fun = &{Nx.pad(&1, &2, [{1, 2, 0}, {-1, 0, 2}]), Nx.pad(&1, 0, [{0, -1, 1}, {0, 0, 0}])}
    assert_agrees(fun, [sample({3, 4}, :s8), plain(9, :s8)])
    assert_gives(&Nx.pad(&1, 0.5, [{1, 0, 0}]), [plain([3], :s8)], plain([0.5, 3.0]))
  end

  test "concatenate and stack, of mixed types and of many parts" do
    fun =
      &{Nx.concatenate([&1, &2, &1], axis: 1), Nx.stack([&1, &2], axis: 2), Nx.stack([&2, &1])}

    assert_agrees(fun, [sample({2, 3}, :u8), sample({2, 3}, :f16)])
    assert_agrees(&Nx.stack/1, [List.to_tuple(for n <- 1..200, do: plain(n))])
  end

  test "starts that are tensors clamp" do
    fun = fn a, row, column ->
      {Nx.slice(a, [row, column], [2, 3]), Nx.slice(a, [row, 1], [3, 4], strides: 2),
       Nx.put_slice(a, [row, column], Nx.tensor([[0.5, 1.5]]))}
    end

    for {row, column} <- [{1, 2}, {-5, 200}] do
      assert_agrees(fun, [sample({4, 6}, :s16), plain(row, :s64), plain(column, :u8)])
    end
  end

  test "to_batched" do
    for leftover <- [:repeat, :discard], size <- [1, 2, 5] do
      batches =
        &(&1 |> Nx.to_batched(size, leftover: leftover) |> Enum.to_list() |> List.to_tuple())

      a = sample({5, 2}, :f32)
      assert_close(batches.(Nx.backend_copy(a, Rexla.Backend)), reference(batches, [a]))
    end
  end

  test "names and vectorized axes" do
    a = sample({2, 3, 4}, :f32) |> Nx.rename([nil, :row, :column]) |> Nx.vectorize(:x)
    b = sample({5, 4}, :s32) |> Nx.vectorize(:y)

    fun = fn a, b ->
      {Nx.add(a, b), Nx.sum(a, axes: [:row]), Nx.dot(a, b), Nx.transpose(a), Nx.argmax(a), a[1],
       Nx.take(b, Nx.tensor([3, 0])), Nx.devectorize(a), Nx.cumulative_sum(b)}
    end

    assert_agrees(fun, [a, b])
  end
end
