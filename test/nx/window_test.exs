defmodule Rexla.WindowTest do
  # Padding in window ops. `Nx.BinaryBackend` lets it win a scatter, so the reference is written here.
  use Rexla.Case, async: true

  @compile {:no_warn_undefined, Axon.Layers}

  # For each window in row-major order, the positions of the elements that it holds.
  defp windows(shape, sizes, opts) do
    dilations = opts[:window_dilations] || List.duplicate(1, tuple_size(shape))
    axes = [Tuple.to_list(shape), Tuple.to_list(sizes), opts[:strides], opts[:padding], dilations]

    for axis <- Enum.zip(axes), reduce: [[0]] do
      windows ->
        for window <- windows, along <- along(axis), do: extend(window, along, elem(axis, 0))
    end
  end

  defp along({extent, size, stride, {low, high}, dilation}) do
    reach = (size - 1) * dilation

    for first <- -low..(extent + high - 1 - reach)//stride,
        do: Enum.filter(first..(first + reach)//dilation, &(&1 in 0..(extent - 1)))
  end

  defp extend(window, along, extent),
    do: for(outer <- window, at <- along, do: outer * extent + at)

  defp scattered(direction, a, source, initial, sizes, opts) do
    elements = List.to_tuple(Nx.to_flat_list(a))
    sign = if direction == :max, do: 1, else: -1

    totals =
      for {[_ | _] = window, term} <- Enum.zip(windows(a.shape, sizes, opts), source),
          reduce: Tuple.duplicate(initial, Nx.size(a)) do
        totals ->
          winner = Enum.max_by(window, &{rank(elem(elements, &1), sign), &1})
          put_elem(totals, winner, elem(totals, winner) + term)
      end

    totals |> Tuple.to_list() |> plain() |> Nx.reshape(a.shape)
  end

  defp rank(:nan, _sign), do: {2, 0}
  defp rank(:infinity, sign), do: {sign, 0}
  defp rank(:neg_infinity, sign), do: {-sign, 0}
  defp rank(number, sign), do: {0, sign * number}

  defp pooled(a, sizes, opts),
    do: Nx.Defn.debug_expr_apply(&Nx.window_sum(&1, sizes, opts), [Nx.to_template(a)]).shape

  defp assert_scatters(a, initial, sizes, opts) do
    source = reference(fn -> Nx.add(Nx.iota(pooled(a, sizes, opts)), 1) end, [])
    terms = Nx.to_flat_list(source)

    assert_gives(
      &{Nx.window_scatter_max(&1, &2, &3, sizes, opts),
       Nx.window_scatter_min(&1, &2, &3, sizes, opts)},
      [a, source, plain(initial)],
      {scattered(:max, a, terms, initial, sizes, opts),
       scattered(:min, a, terms, initial, sizes, opts)}
    )
  end

  describe "a scatter" do
    test "ignores padding of any width, negative too, whatever the initial value" do
      for {strides, padding} <- [
            {[1, 2], [{1, 0}, {1, 2}]},
            {[2, 1], [{3, 4}, {0, 5}]},
            {[1, 1], [{-1, 2}, {2, -2}]},
            {[1, 3], [{-5, 3}, {0, 0}]}
          ],
          initial <- [-100, 0, 100] do
        assert_scatters(sample({5, 6}, :s32), initial, {2, 3}, strides: strides, padding: padding)
      end
    end

    test "gives an element the tie with padding, at the ends of each type's range" do
      opts = [strides: [1], padding: [{2, 2}]]

      for kind <- [:s, :u], bits <- [2, 4, 8, 16, 32, 64] do
        least = if kind == :s, do: -(2 ** (bits - 1)), else: 0
        greatest = least + 2 ** bits - 1
        assert_scatters(plain([greatest, 1, least, least], {kind, bits}), 0, {2}, opts)
        assert_scatters(plain([least, 1, greatest, greatest], {kind, bits}), 0, {2}, opts)
      end

      ends = for type <- [:f8 | float_types()], do: {type, :neg_infinity, :infinity}

      for {type, least, greatest} <- [{:f8_e4m3fn, -448.0, 448.0} | ends] do
        assert_scatters(plain([greatest, 1.0, least, least], type), 0, {2}, opts)
        assert_scatters(plain([least, 1.0, greatest, greatest], type), 0, {2}, opts)
      end
    end

    test "lets a NaN win, but not a NaN that is the initial value" do
      opts = [strides: [1], padding: [{1, 1}]]
      assert_scatters(plain([:nan, 1.0, :nan, :nan, -2.0]), 0, {3}, opts)

      fun = &Nx.window_scatter_max(&1, &2, &3, {2}, opts)
      args = [plain([-1.0]), plain([1.0, 2.0]), plain(:nan)]
      assert_gives(fun, args, plain([:nan]))
    end

    test "of a vectorized tensor ignores padding" do
      a = Nx.vectorize(plain([[-3.0, -1.0, -2.0], [-1.0, -2.0, -3.0]]), :x)
      fun = &Nx.window_scatter_max(&1, &2, 0, {3}, padding: :same)
      expected = Nx.vectorize(plain([[0, 7, 0], [3, 4, 0]]), :x)
      assert_gives(fun, [a, plain([1, 2, 4])], expected)
    end
  end

  describe "the gradient of a pool" do
    test "of negative numbers reaches them all" do
      fun = &Nx.Defn.grad(&1, fn a -> Nx.sum(Nx.window_max(a, {3}, padding: :same)) end)
      assert_gives(fun, [plain([-3.0, -1.0, -2.0, -4.0])], plain([0.0, 3.0, 1.0, 0.0]))
    end

    test "goes to each window's extreme, with any strides and padding" do
      for {direction, op, shift} <- [{:max, :window_max, -2}, {:min, :window_min, 2}],
          type <- [:bf16, :f32],
          opts <- [
            [strides: [1, 1], padding: [{1, 1}, {1, 1}]],
            [strides: [2, 3], padding: [{0, 3}, {4, -1}]]
          ] do
        a = reference(&Nx.add(&1, shift), [sample({5, 6}, type)])
        expected = scattered(direction, a, Stream.cycle([1.0]), 0.0, {2, 3}, opts)
        gradient = &Nx.Defn.grad(&1, fn a -> Nx.sum(apply(Nx, op, [a, {2, 3}, opts])) end)
        assert_gives(&Nx.as_type(gradient.(&1), :f32), [a], expected)
      end
    end

    # With these strides, Nx does not notice that it has dropped the dilations.
    @dilated [strides: [2, 3], padding: [{1, 1}, {0, 1}], window_dilations: [2, 3]]

    test "with dilations goes to each window's extreme, where its value is used" do
      a = sample({5, 6}, :f32)

      for {direction, op} <- [max: :window_max, min: :window_min] do
        loss = &Nx.sum(apply(Nx, op, [&1, {2, 2}, @dilated]))
        {_, gradient} = Rexla.jit_apply(&Nx.Defn.value_and_grad(&1, loss), [a])

        assert_close(
          gradient,
          scattered(direction, a, Stream.cycle([1.0]), 0.0, {2, 2}, @dilated)
        )
      end
    end

    test "with dilations is not confused with a scatter that a user wrote, or with a pool of another tensor" do
      undilated = Keyword.delete(@dilated, :window_dilations)
      a = sample({5, 6}, :f32)

      unpool =
        &Nx.window_scatter_max(&1, Nx.window_max(&1, {2, 2}, @dilated), 0, {2, 2}, undilated)

      pooled = Nx.to_flat_list(reference(&Nx.window_max(&1, {2, 2}, @dilated), [a]))
      assert_gives(unpool, [a], scattered(:max, a, pooled, 0.0, {2, 2}, undilated))

      both =
        &Nx.sum(Nx.add(Nx.window_max(&1, {2, 2}, @dilated), Nx.window_max(&2, {2, 2}, undilated)))

      apart = fn a -> both.(a, Nx.negate(Nx.negate(a))) end
      {_, gradient} = Rexla.jit_apply(&Nx.Defn.value_and_grad(&1, apart), [a])

      parts =
        for opts <- [@dilated, undilated],
            do: scattered(:max, a, Stream.cycle([1.0]), 0.0, {2, 2}, opts)

      assert_close(gradient, reference(&Nx.add/2, parts))
    end

    @tag :axon
    test "of Axon's with dilations goes to each window's maximum" do
      a = reference(&Nx.subtract(&1, 2), [sample({2, 5, 7, 3}, :f32)])

      opts = [
        strides: [1, 2, 2, 1],
        padding: List.duplicate({0, 0}, 4),
        window_dilations: [1, 2, 2, 1]
      ]

      loss = &Nx.sum(Axon.Layers.max_pool(&1, kernel_size: 2, window_dilations: 2))
      {_, gradient} = Rexla.jit_apply(&Nx.Defn.value_and_grad(&1, loss), [a])
      assert_close(gradient, scattered(:max, a, Stream.cycle([1.0]), 0.0, {1, 2, 2, 1}, opts))
    end

    @tag :axon
    test "of Axon's goes to each window's maximum" do
      a = reference(&Nx.subtract(&1, 2), [sample({2, 5, 6, 3}, :f32)])
      opts = [strides: [1, 2, 2, 1], padding: [{0, 0}, {1, 1}, {1, 1}, {0, 0}]]
      expected = scattered(:max, a, Stream.cycle([1.0]), 0.0, {1, 3, 3, 1}, opts)
      pool = &Axon.Layers.max_pool(&1, kernel_size: 3, strides: 2, padding: :same)
      assert_gives(&Nx.Defn.grad(&1, fn a -> Nx.sum(pool.(a)) end), [a], expected)
    end
  end

  test "padding changes no window's reduction, and alone gives its identity" do
    opts = [strides: [2, 1], padding: [{4, 1}, {-1, 3}], window_dilations: [2, 2]]

    for {type, least, greatest} <- [{:f32, :neg_infinity, :infinity}, {:s8, -128, 127}],
        {op, identity, fold} <- [
          {:window_max, least, &Enum.max/1},
          {:window_min, greatest, &Enum.min/1},
          {:window_sum, 0, &Enum.sum/1},
          {:window_product, 1, &Enum.product/1}
        ] do
      a = sample({4, 5}, type)
      elements = List.to_tuple(Nx.to_flat_list(a))
      fun = &apply(Nx, op, [&1, {2, 2}, opts])
      out = Nx.Defn.debug_expr_apply(fun, [a])

      folded =
        for window <- windows(a.shape, {2, 2}, opts),
            do: if(window == [], do: identity, else: fold.(Enum.map(window, &elem(elements, &1))))

      assert_gives(fun, [a], folded |> plain(out.type) |> Nx.reshape(out.shape))
    end
  end
end
