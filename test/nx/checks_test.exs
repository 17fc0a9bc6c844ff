defmodule Rexla.ChecksTest do
  use Rexla.Case, async: true
  import Nx.Defn
  alias Nx.LinAlg
  alias Rexla.CheckError

  @all [checks: [:nan, :bounds]]

  defp eager(fun, args, opts \\ @all) do
    args = Enum.map(args, &Nx.backend_copy(&1, Rexla.Backend))
    Nx.with_default_backend({Rexla.Backend, opts}, fn -> apply(fun, args) end)
  end

  defp compiled(fun, args), do: Rexla.jit_apply(fun, args, @all)
  defp outline(%CheckError{} = error), do: {error.op, error.position, error.value}

  defp compiled_fault(fun, args),
    do: outline(assert_raise(CheckError, fn -> compiled(fun, args) end))

  # The error, which is the same eager and compiled.
  defp error(fun, args) do
    error = assert_raise CheckError, fn -> compiled(fun, args) end
    assert assert_raise(CheckError, fn -> eager(fun, args) end) == error
    error
  end

  defp fault(fun, args), do: outline(error(fun, args))

  defp assert_passes(fun, args) do
    expected = Rexla.jit_apply(fun, args)
    assert_close(compiled(fun, args), expected)
    assert_close(eager(fun, args), expected)
  end

  describe ":nan" do
    test "gives the op, its operands, the position and the values there" do
      error = error(&Nx.exp(Nx.divide(&1, &2)), [plain([[1.0, 2.0], [3.0, 4.0]]), plain([1, 0])])

      assert %{check: :nan, layer: nil, operands: [{{:f, 32}, {2, 2}}, {{:s, 32}, {2}}]} = error

      assert error.message ==
               """
               divide made Inf from 2.0 and 0
                 operands: f32[2][2], s32[2]
                 position: [0, 1] of the result, f32[2][2]\
               """
    end

    test "raises at the op that comes first in the program" do
      fun = fn x ->
        first = Nx.log(x)
        Nx.add(Nx.sqrt(x), first)
      end

      assert fault(fun, [plain([1.0, -1.0])]) == {:log, [1], :nan}
    end

    test "passes on what was not finite before, element by element" do
      assert_passes(&Nx.log(Nx.add(&1, 1)), [plain([:nan, :infinity, 1.0])])
      assert fault(&Nx.exp/1, [plain([:nan, :infinity, 100.0])]) == {:exp, [2], :infinity}
      rows = plain([[:infinity, 1.0], [3.0e38, 3.0e38]])
      assert fault(&Nx.sum(&1, axes: [1]), [rows]) == {:sum, [1], :infinity}
    end

    test "lets a mask of -Inf through a softmax, unless it covers a row" do
      softmax = fn x, mask ->
        x = Nx.select(mask, x, :neg_infinity)
        e = Nx.exp(Nx.subtract(x, Nx.reduce_max(x)))
        Nx.divide(e, Nx.sum(e))
      end

      assert_passes(softmax, [plain([1.0, 2.0]), plain([1, 0])])
      assert fault(softmax, [plain([1.0, 2.0]), plain([0, 0])]) == {:subtract, [0], :nan}
    end

    test "lets a masked row through a compiled logsumexp, but not one that underflows" do
      x = plain([[:neg_infinity, :neg_infinity], [-200.0, :neg_infinity]])
      assert Nx.to_list(compiled(&Nx.logsumexp(&1, axes: [1]), [x])) == [:neg_infinity, -200.0]
      naive = &Nx.log(Nx.sum(Nx.exp(&1), axes: [1]))
      assert compiled_fault(naive, [x]) == {:log, [1], :neg_infinity}
    end

    test "covers every kind of op and float" do
      big = plain([[1.0, 1.0], [3.0e38, 3.0e38]])
      singular = plain([[1.0, 2.0], [2.0, 4.0]])
      image = &Nx.reshape(&1, {1, 1, 2, 2})

      for {op, fun, arg} <- [
            {:dot, &Nx.dot(&1, &1), big},
            {:conv, &Nx.conv(image.(&1), image.(&1)), big},
            {:product, &Nx.product/1, big},
            {:window_sum, &Nx.window_sum(&1, {1, 2}), big},
            {:cumulative_sum, &Nx.cumulative_sum(&1, axis: 1), big},
            {:fft, &Nx.fft/1, big},
            {:reduce, &Nx.reduce(&1, 0, fn a, b -> Nx.add(a, b) end), big},
            {:indexed_add, &Nx.indexed_add(&1, Nx.tensor([1, 1]), 3.0e38), big},
            {:cholesky, &LinAlg.cholesky/1, plain([[1.0, 2.0], [2.0, 1.0]])},
            {:solve, &LinAlg.solve(&1, Nx.eye(2)), singular},
            {:triangular_solve, &LinAlg.triangular_solve(&1, Nx.eye(2)), plain([[1, 0], [1, 0]])},
            {:as_type, &Nx.as_type(&1, :f16), plain([70_000])},
            {:as_type, &Nx.as_type(&1, :f32), plain([1.0e300], :f64)},
            {:multiply, &Nx.multiply(&1, 1.0e5), plain([1.0], :f16)},
            {:add, &Nx.add(&1, &1), plain([57_344.0], :f8)},
            {:log, &Nx.log/1, plain([0.0], :bf16)},
            {:sqrt, &Nx.sqrt/1, plain([-1.0], :f8_e4m3fn)},
            {:rsqrt, &Nx.rsqrt/1, plain(0)},
            {:exp, &Nx.exp/1, plain([Complex.new(100, 1)])}
          ] do
        assert {^op, _, _} = found = compiled_fault(fun, [arg])
        assert outline(assert_raise(CheckError, fn -> eager(fun, [arg]) end)) == found
      end

      assert {:invert, _, :nan} =
               compiled_fault(&LinAlg.invert/1, [Nx.divide(Nx.iota({3, 3}), 7)])
    end

    test "counts vectorized axes as leading axes" do
      x = Nx.vectorize(plain([[1.0, 2.0], [-3.0, 4.0]]), :batch)
      assert %{position: [1, 0], operands: [{_, {2, 2}}]} = error(&Nx.log/1, [x])
    end

    test "takes the sum of a compiled mean as Rexla does, before it is rounded" do
      x = Nx.broadcast(plain(60_000, :f16), {4})
      assert Nx.to_number(compiled(&Nx.mean/1, [x])) == 60_000
      assert fault(&Nx.sum/1, [x]) == {:sum, [], :infinity}
    end
  end

  describe "a select in compiled code" do
    defn guarded(x, bound), do: Nx.select(x > bound, 2 * Nx.log(x) + 1, 0)
    defn mended(x), do: x |> Nx.sqrt() |> then(&Nx.select(Nx.is_nan(&1), 0, &1))
    defn leaking(x), do: x |> Nx.log() |> then(&{Nx.select(x > 0, &1, 0), Nx.sum(&1)})
    defn spread(x, mask), do: Nx.select(mask, 0, Nx.new_axis(Nx.log(x), 1))

    defn labelled(x, at),
      do: Nx.select(Nx.tile(Nx.new_axis(at >= 0, 1), [1, 2]), Nx.take(x, at), 0)

    test "excuses only the elements that it does not choose" do
      x = plain([1.0, -1.0, 0.0])
      assert Nx.to_list(compiled(&guarded/2, [x, 0])) == [1.0, 0.0, 0.0]
      assert compiled_fault(&guarded/2, [x, -0.5]) == {:log, [2], :neg_infinity}
      assert Nx.to_list(compiled(&mended/1, [x])) == [1.0, 0.0, 0.0]
      assert compiled_fault(&leaking/1, [x]) == {:log, [1], :nan}

      assert Nx.shape(compiled(&spread/2, [x, plain([[0, 0], [1, 1], [1, 1]])])) == {3, 2}
      mask = plain([[0, 0], [1, 1], [1, 0]])
      assert compiled_fault(&spread/2, [x, mask]) == {:log, [2], :neg_infinity}
    end

    test "excuses an index whose elements it does not choose" do
      x = plain([[1, 2], [3, 4]])
      assert Nx.to_list(compiled(&labelled/2, [x, plain([-100, 1])])) == [[0, 0], [3, 4]]
      assert compiled_fault(&labelled/2, [x, plain([-100, 2])]) == {:take, [1], 2}
    end

    test "does not excuse what its gradient lets through" do
      gradient = &Nx.Defn.grad(&1, fn x -> Nx.sum(Nx.select(Nx.greater(x, 0), Nx.sqrt(x), 0)) end)
      assert {_, [1], :nan} = compiled_fault(gradient, [plain([1.0, -1.0])])
    end
  end

  describe ":bounds" do
    test "gives the index, its range and its position" do
      error = error(&Nx.take(&1, &2, axis: 1), [Nx.iota({2, 3}), plain([[0, 2], [3, -1]])])

      assert error.message ==
               """
               take used the index 3 along axis 1, whose range is 0..2
                 operands: s32[2][3], s32[2][2]
                 position: [1, 0] of the indices\
               """
    end

    test "covers each op that takes an index, at both ends of its range" do
      x = Nx.iota({2, 4})
      point = &Nx.new_axis(Nx.stack([Nx.as_type(1, &1.type), &1]), 0)

      for {op, position, last, fun} <- [
            {:gather, [0, 1], 3, &Nx.gather(&1, point.(&2))},
            {:take, [0], 1, &Nx.take(&1, Nx.new_axis(&2, 0))},
            {:take_along_axis, [0, 0], 3,
             &Nx.take_along_axis(&1, Nx.broadcast(&2, {2, 1}), axis: 1)},
            {:indexed_add, [0, 1], 3, &Nx.indexed_add(&1, point.(&2), Nx.tensor([5]))},
            {:indexed_put, [0, 1], 3, &Nx.indexed_put(&1, point.(&2), Nx.tensor([5]))},
            {:slice, [1], 1, &Nx.slice(&1, [0, &2], [1, 3], strides: 2)},
            {:slice, [0], 1, & &1[&2]},
            {:put_slice, [1], 2, &Nx.put_slice(&1, [0, &2], Nx.tensor([[7, 8]]))}
          ] do
        for index <- [0, last], do: assert_passes(fun, [x, plain(index)])

        for index <- [-1, last + 1],
            do: assert(fault(fun, [x, plain(index)]) == {op, position, index})
      end
    end

    test "takes indices of any type, static starts and vectorized indices" do
      x = Nx.iota({300})
      assert_passes(&Nx.take/2, [x, plain([255], :u8)])

      for {index, type} <- [{-1, :s8}, {2 ** 32, :s64}, {2 ** 64 - 1, :u64}],
          do: assert(fault(&Nx.take/2, [x, plain([0, index], type)]) == {:take, [1], index})

      assert fault(&Nx.slice(&1, [-1], [2]), [x]) == {:slice, [0], -1}
      assert fault(&Nx.put_slice(&1, [-2], Nx.tensor([1])), [x]) == {:put_slice, [0], -2}
      assert error(&Nx.take/2, [x, Nx.vectorize(plain([[1], [300]]), :batch)]).value == 300
    end
  end

  describe "control flow" do
    defn(endless(x), do: while(x, Nx.logical_not(x > 10), do: Nx.sqrt(x) - 1))
    defn branched(x, flag), do: if(flag, do: Nx.log(x), else: x)
    defn hooked(x), do: x |> hook(:before) |> Nx.log() |> hook(:after)

    defn scanned(x, count) do
      {total, _, _, _} =
        while {total = 0.0, i = 0, x, count}, i < count, do: {total + x[i], i + 1, x, count}

      total
    end

    test "a fault stops a loop, and one in a branch that is not taken is none" do
      assert compiled_fault(&endless/1, [4.0]) == {:sqrt, [], :nan}
      assert Nx.to_number(compiled(&scanned/2, [plain([1.0, 2.0]), 2])) == 3.0
      assert compiled_fault(&scanned/2, [plain([1.0, 2.0]), 3]) == {:slice, [0], 2}
      assert Nx.to_number(compiled(&branched/2, [-1.0, 0])) == -1.0
      assert compiled_fault(&branched/2, [-1.0, 1]) == {:log, [], :nan}
    end

    defn graded(x) do
      cond do
        x == 0 -> 0.0
        1 / x > 10 -> 1.0
        x > 50 -> Nx.exp(x)
        x > 2 -> 3.0
        Nx.sqrt(x) > 1 -> 4.0
        true -> 5.0
      end
    end

    test "a long cond checks only the tests and the body that it reaches" do
      assert Nx.to_number(compiled(&graded/1, [0.0])) == 0.0
      assert compiled_fault(&graded/1, [100.0]) == {:exp, [], :infinity}
      assert compiled_fault(&graded/1, [-1.0]) == {:sqrt, [], :nan}
    end

    test "a vectorized branch is checked only where it is taken" do
      x = Nx.vectorize(plain([1.0, -1.0]), :batch)
      flags = &Nx.vectorize(plain(&1), :batch)
      assert Nx.to_flat_list(compiled(&branched/2, [x, flags.([1, 0])])) == [0.0, -1.0]
      assert Nx.to_flat_list(compiled(&branched/2, [x, flags.([0, 0])])) == [1.0, -1.0]
      assert compiled_fault(&branched/2, [x, flags.([0, 1])]) == {:log, [1], :nan}
      assert compiled_fault(&branched/2, [x, flags.([1, 1])]) == {:log, [1], :nan}
    end

    defn paired(x) do
      cond do
        x > 0 -> {Nx.log(x), x}
        x > -5 -> {x, Nx.sqrt(-x - 2)}
        true -> {x, x}
      end
    end

    test "so is each result of each clause of a vectorized cond" do
      rows = &[Nx.vectorize(plain(&1), :batch)]
      {logs, roots} = compiled(&paired/1, rows.([1.0, -3.0, -9.0]))

      assert {Nx.to_flat_list(logs), Nx.to_flat_list(roots)} ==
               {[0.0, -3.0, -9.0], [1.0, 1.0, -9.0]}

      assert compiled_fault(&paired/1, rows.([1.0, -3.0, -1.0])) == {:sqrt, [2], :nan}
    end

    test "the ops inside a block of the user's are checked" do
      block = &Nx.block(%URI{}, [&1], &1, fn _, x -> Nx.log(x) end)
      assert fault(block, [plain([-1.0])]) == {:log, [0], :nan}
    end

    test "hooks before the fault run, and none after it" do
      hooks = Map.new([:before, :after], fn name -> {name, fn _ -> send(self(), name) end} end)

      assert_raise CheckError, fn ->
        Rexla.jit_apply(&hooked/1, [-1.0], [hooks: hooks] ++ @all)
      end

      assert Process.info(self(), :messages) == {:messages, [:before]}
    end

    test "a gradient is checked, through a loop too" do
      norm = &Nx.Defn.grad(&1, fn x -> Nx.sqrt(Nx.sum(Nx.multiply(x, x))) end)
      assert {:divide, [], :infinity} = compiled_fault(norm, [plain([0.0, 0.0])])

      gradient = &Nx.Defn.grad(&1, fn x -> scanned(Nx.exp(x), &2) end)
      assert Nx.to_list(compiled(gradient, [plain([0.0, 0.0, 0.0]), 2])) == [1.0, 1.0, 0.0]
    end
  end

  describe "the option" do
    test "is off by default, and each check is separate" do
      {nan, outside} = {[plain([-1.0])], [plain([1.0]), plain([5])]}

      for run <- [&eager/3, &Rexla.jit_apply/3] do
        for opts <- [[], [checks: []], [checks: [:bounds]]],
            do: assert(Nx.to_list(run.(&Nx.log/1, nan, opts)) == [:nan])

        assert Nx.to_list(run.(&Nx.take/2, outside, checks: [:nan])) == [1.0]
      end

      assert Rexla.explain(&Nx.log/1, nan).launches == 1
    end

    test "of the default backend holds for compiled functions, unless they have their own" do
      assert_raise CheckError, fn -> eager(Rexla.jit(&Nx.log/1), [plain(-1.0)]) end
      assert Nx.to_number(eager(Rexla.jit(&Nx.log/1, checks: []), [plain(-1.0)])) == :nan
    end

    test "refuses wrong values, and the backend of a single tensor" do
      for value <- [true, :nan, [:nans], [nan: true], [:nan | :bounds]],
          run <- [&eager/3, &Rexla.jit_apply/3] do
        assert_raise ArgumentError, ~r/:checks to be a list with any of :nan and :bounds/, fn ->
          run.(&Nx.log/1, [plain(1.0)], checks: value)
        end
      end

      assert_raise ArgumentError, ~r/option of the default backend/, fn ->
        Nx.tensor([1.0], backend: {Rexla.Backend, @all})
      end
    end
  end
end
