defmodule Rexla.FoldTest do
  # Reductions with a user's function. `horner/2` shows both the order and the argument order.
  use Rexla.Case, async: true
  import Nx.Defn

  defn horner(x, acc), do: acc * 2 - x
  defn branching(x, acc), do: if(x > 0, do: acc * 2 + x, else: acc - 1)

  defn looping(x, acc) do
    {acc, _} =
      while {acc, x = Nx.reshape(x, {})}, x > 0 do
        {acc + x, x - 2}
      end

    acc
  end

  test "reduce takes the elements in row-major order" do
    for opts <- [[], [axes: [2, 0]], [axes: [1], keep_axes: true]] do
      assert_agrees(&Nx.reduce(&1, &2, opts, fn x, acc -> horner(x, acc) end), [
        sample({2, 3, 4}, :s32),
        plain(5)
      ])
    end
  end

  test "reduce with other types, a scalar, a vectorized tensor and a constant function" do
    fun = &Nx.reduce(&1, 1.5, fn x, acc -> horner(x, acc) end)

    for a <- [sample({4}, :u8), plain(2.0), Nx.vectorize(sample({2, 40}, :f64), :x)],
        do: assert_agrees(fun, [a])

    a = complex_sample({2, 3}, :c64)

    assert_agrees(&Nx.reduce(&1, 0, [axes: [1]], fn x, acc -> horner(Nx.conjugate(x), acc) end), [
      a
    ])

    assert_agrees(&Nx.reduce(&1, 0, [axes: [1]], fn _, _ -> 7 end), [sample({2, 3}, :s32)])
  end

  test "window_reduce pads with the accumulator, and has strides and dilations" do
    opts = [strides: [2, 1], window_dilations: [1, 2], padding: [{1, 0}, {0, 1}]]

    for fun <- [&horner/2, &branching/2] do
      assert_agrees(&Nx.window_reduce(&1, 3, {2, 2}, opts, fun), [sample({4, 4}, :s32)])
    end
  end

  test "a function that is one operator is an ordinary reduction" do
    pool = [strides: [2, 1], window_dilations: [1, 2], padding: [{1, 0}, {0, 1}]]

    for fun <- [&Nx.add/2, &Nx.multiply(&2, &1), &Nx.min/2, &Nx.max/2],
        fold <- [
          &Nx.reduce(&1, &2, fun),
          &Nx.reduce(&1, &2, [axes: [0], keep_axes: true], fun),
          &Nx.window_reduce(&1, &2, {2, 2}, pool, fun)
        ],
        type <- [:s32, :f32] do
      args = [sample({3, 4}, type), plain(3, type)]
      assert_agrees(fold, args)
      assert Enum.all?(Rexla.explain(fold, args).kernels, &(&1.launches_in_loops == 0))
    end

    bytes = [plain([200, 100, 7], :u8), plain(1, :u8)]
    add = &Nx.add/2
    assert_gives(&Nx.reduce(&1, &2, add), bytes, plain(52, :u8))
    assert_gives(&Nx.window_reduce(&1, &2, {2}, add), bytes, plain([45, 108], :u8))
  end

  test "an operator on anything but both arguments is still applied step by step" do
    for fun <- [
          &Nx.add(Nx.negate(&2), &1),
          fn x, _ -> Nx.add(x, x) end,
          fn _, acc -> Nx.add(acc, 1) end
        ],
        do: assert_agrees(&Nx.reduce(&1, 3, fun), [sample({5}, :s32)])
  end

  test "a function with control flow" do
    for fun <- [&branching/2, &looping/2] do
      assert_agrees(&Nx.reduce(&1, 1, [axes: [0]], fun), [sample({3, 2}, :s32)])
    end
  end

  defn in_branch(a), do: if(Nx.any(a), do: Nx.reduce(a, 0, &horner/2), else: -1)

  test "the function's parameters are its own, inside a branch too" do
    for a <- [[1, 2, 3], [0, 0, 0]], do: assert_agrees(&in_branch/1, [plain(a)])
  end

  defn pooled(a),
    do:
      Nx.window_reduce(
        a,
        1,
        {2, 2},
        [strides: [2, 1], window_dilations: [1, 2], padding: :same],
        &horner/2
      )

  test "functions that cannot be traced: the evaluator's, and those that hold a device tensor" do
    assert_agrees(&pooled/1, [sample({3, 4}, :s32)])
    {a, factor} = {sample({2, 3, 2}, :s32), Nx.tensor(3)}

    fun = fn a, factor ->
      Nx.reduce(a, 1, [axes: [2, 0]], &Nx.subtract(Nx.multiply(&2, factor), &1))
    end

    assert_close(fun.(Nx.backend_copy(a, Rexla.Backend), factor), reference(fun, [a, plain(3)]))
  end

  defmodule Scaled do
    defstruct []
  end

  test "an eager function sees the present value of whatever it reads" do
    x = Nx.iota({6}, backend: Rexla.Backend)
    scaled_sum = fn a, b -> Nx.add(Nx.multiply(a, Process.get(:factor)), b) end
    scaled = fn _, a -> Nx.multiply(a, Process.get(:factor)) end

    for factor <- [1, 10, 1] do
      Process.put(:factor, factor)
      assert Nx.to_number(Nx.reduce(x, 0, scaled_sum)) == 15 * factor
      assert Nx.to_list(Nx.window_reduce(x, 0, {6}, scaled_sum)) == [15 * factor]
      assert Nx.to_number(Nx.sum(Nx.block(%Scaled{}, [x], x, scaled))) == 15 * factor
    end
  end

  test "a device tensor may be anywhere in the function's closure, or come from elsewhere" do
    {a, factor} = {Nx.tensor([1, 2, 3]), Nx.tensor(3)}
    {map, nested, get} = {%{factor: factor}, [{:ok, %{1 => [factor]}}], fn -> factor end}
    Process.put(:factor, factor)
    scaled = &Nx.add(Nx.multiply(&1, &3), &2)

    {typed, _} =
      Code.eval_string("fn x, acc -> Nx.add(Nx.multiply(x, map.factor), acc) end", map: map)

    for fun <- [
          typed,
          &scaled.(&1, &2, map.factor),
          &scaled.(&1, &2, hd(nested[:ok][1])),
          &scaled.(&1, &2, get.()),
          &scaled.(&1, &2, Process.get(:factor)),
          &Nx.add(Nx.to_number(&1) * 3, &2)
        ] do
      assert_close(Nx.reduce(a, 0, fun), plain(18))
      assert_close(Nx.window_reduce(a, 0, {2}, fun), plain([9, 15]))
    end
  end

  test "a function typed in IEx is traced if it holds no device tensor, and its errors surface" do
    source = "fn x, acc -> send(self(), :called); Nx.add(x, acc) end"
    {typed, _} = Code.eval_string(source, unused: Nx.tensor(1))
    assert_close(Nx.reduce(Nx.iota({5}), 0, typed), plain(10))
    assert Process.info(self(), :messages) == {:messages, [:called]}

    assert_raise RuntimeError, "mine", fn ->
      Nx.reduce(Nx.iota({5}), 0, fn _, _ -> raise "mine" end)
    end
  end

  test "a function may use a captured tensor, and call a hook for each element" do
    weights = Nx.backend_copy(Nx.tensor([1, 2, 3]), Nx.Defn.Expr)

    fun = fn x, acc ->
      x |> Nx.Defn.Kernel.hook(:x) |> Nx.multiply(weights) |> Nx.sum() |> Nx.add(acc)
    end

    hooks = %{x: &send(self(), Nx.to_number(&1))}
    found = Rexla.jit_apply(&Nx.reduce(&1, 0, [axes: [0]], fun), [Nx.iota({2, 2})], hooks: hooks)
    assert_close(found, plain([12, 24]))
    assert Process.info(self(), :messages) == {:messages, [0, 2, 1, 3]}
  end
end
