defmodule Rexla.ControlTest do
  use Rexla.Case, async: true
  import Nx.Defn
  alias Nx.Defn.{Composite, Expr}

  defn collatz(n) do
    while {n, steps = 0}, n - 1 do
      {if(rem(n, 2), do: 3 * n + 1, else: div(n, 2)), steps + 1}
    end
  end

  defn table(a) do
    {sums, _} =
      while {sums = a, a}, row <- 0..2 do
        {sums, _, _} =
          while {sums, a, row}, column <- 1..3 do
            sum = sums[[row, column - 1]] + a[[row, column]]
            {Nx.put_slice(sums, [row, column], Nx.reshape(sum, {1, 1})), a, row}
          end

        {sums, a}
      end

    {sums, a}
  end

  test "while, with a condition that is no u8, nested, and updating a slice" do
    for n <- [1, 6], do: assert_agrees(&collatz/1, [plain(n)])
    assert_agrees(&table/1, [sample({3, 4}, :f32)])
    assert_agrees(&collatz/1, [Nx.vectorize(plain([1, 6, 3]), :x)])
  end

  defn choose(n, a, unused) do
    shared = Nx.abs(a)

    cond do
      n < 0 -> {shared + 1, n}
      Nx.sum(shared) < n -> {if(n > 100, do: shared * a, else: a), 1.5}
      n -> {Nx.sum(unused), n}
      true -> {0, shared[0]}
    end
  end

  test "cond, with shared values, nesting and branches of different types" do
    for n <- [-1, 0, 1, 50, 200] do
      assert_agrees(&choose/3, [plain(n), sample({4}, :f32), sample({2}, :u8)])
    end

    assert_agrees(&choose/3, [Nx.vectorize(plain([-1, 0]), :x), sample({4}, :f32), plain(1)])
  end

  defn map_in_branch(flag, map) do
    if flag do
      while map, map.count < 3 do
        %{count: map.count + 1, total: map.total * 2}
      end
    else
      map
    end
  end

  test "a while that carries a map, inside if" do
    map = %{count: plain(0), total: plain([1.0, 2.0])}
    for flag <- [0, 1], do: assert_agrees(&map_in_branch/2, [plain(flag), map])
  end

  defn step(flag, a), do: if(flag, do: a + 1, else: a * 2)

  test "a long row of ifs is neither nested nor doubled" do
    fun = fn flag, a -> Enum.reduce(1..100, a, fn _, a -> step(flag, a) end) end
    assert_close(Rexla.jit_apply(fun, [1, 5]), plain(105))
  end

  test "gradients, through metadata nodes" do
    loss = fn a -> a |> Nx.Defn.Kernel.stop_grad() |> Nx.multiply(a) |> Nx.pow(2) |> Nx.sum() end
    assert_agrees(&Nx.Defn.grad(&1, loss), [sample({2, 3}, :f32)])
  end

  test "a captured tensor stays on its device, in loops and branches too" do
    weights = Nx.backend_copy(Nx.tensor([1, 2, 3]), Expr)

    fun = fn a ->
      parameter = Expr.parameter(a, :loop, 0)
      test = Nx.less(Nx.sum(parameter), 20)
      body = Expr.cond([{Nx.any(parameter), Nx.add(parameter, weights)}], weights)
      Expr.while(a, :loop, parameter, test, body)
    end

    assert_close(Rexla.jit_apply(fun, [plain([0, 0, 0])]), plain([4, 8, 12]))

    assert %{inputs: [%Nx.Tensor{data: %Rexla.Backend{}}]} =
             Rexla.Program.new(Nx.negate(weights), hooks: [])
  end

  describe "hooks" do
    defn counted(n) do
      while {i = 0, n}, i < n do
        i = hook(i + 1, :step)
        {if(i == 2, do: hook(%{i: i}, :two).i, else: i), n}
      end
    end

    defn reported(a), do: hook(a * 2, :double, &send(self(), {:default, Nx.to_number(&1)})) + 1

    defp reporter(name),
      do: &send(self(), {name, Composite.traverse(&1, fn t -> Nx.to_number(t) end)})

    test "run in order in the caller, only where they are reached" do
      hooks = %{step: reporter(:step), two: reporter(:two)}
      assert_close(Rexla.jit_apply(&counted/1, [3], hooks: hooks), {plain(3), plain(3)})

      assert Process.info(self(), :messages) ==
               {:messages, [step: 1, step: 2, two: %{i: 2}, step: 3]}
    end

    test "are dropped without a callback" do
      assert_close(Rexla.jit_apply(&counted/1, [3]), {plain(3), plain(3)})
      fun = &(&1 |> Nx.exp() |> Nx.Defn.Kernel.hook(:middle) |> Nx.negate())
      assert Rexla.explain(fun, [plain([1.0, 2.0])]).launches == 1
      assert Rexla.explain(fun, [plain([1.0, 2.0])], hooks: %{middle: & &1}).launches == 2
    end

    test "have a default that each call may replace" do
      assert_close(Rexla.jit_apply(&reported/1, [4]), plain(9))
      assert_received {:default, 8}

      for name <- [:first, :second] do
        Rexla.jit_apply(&reported/1, [5], hooks: %{double: reporter(name)})
        assert_received {^name, 10}
      end

      refute_received _
    end

    defn printed(a), do: print_value(a + 1, label: "next") * 2

    test "print_value prints each time it runs" do
      run = fn -> assert_close(Rexla.jit_apply(&printed/1, [20]), plain(42)) end
      for _ <- 1..2, do: assert(ExUnit.CaptureIO.capture_io(run) =~ ~r/next: .*21/s)
    end

    test "raise in the caller" do
      assert_raise RuntimeError, "mine", fn ->
        Rexla.jit_apply(&counted/1, [3], hooks: %{step: fn _ -> raise "mine" end})
      end
    end
  end

  test "a callback may compile and run on the same device, and its exception reaches the caller" do
    negated = fn a, _ -> Rexla.jit_apply(&Nx.negate/1, [a]) end
    assert_close(Rexla.jit_apply(&Nx.runtime_call(&1, &1, negated), [3]), plain(-3))

    assert_raise RuntimeError, "mine", fn ->
      Rexla.jit_apply(&Nx.runtime_call(&1, &1, fn _, _ -> raise "mine" end), [3])
    end
  end

  test "a user's own block runs its default body" do
    body = fn %URI{port: port}, a, opts -> {Nx.add(a, port), Nx.multiply(a, opts[:by])} end
    assert_agrees(&Nx.block(%URI{port: 2}, [&1, [by: 3]], {&1, &1}, body), [plain([1, 2])])
  end

  test "runtime_call takes and gives containers, and has its result checked" do
    callback = fn {a, b}, opts -> %{sum: Nx.add(a, b), size: plain(opts[:size])} end

    fun = fn a ->
      result =
        Nx.runtime_call(%{sum: a, size: Nx.template({}, :s32)}, {a, a}, [size: 3], callback)

      Nx.multiply(result.sum, result.size)
    end

    assert_agrees(fun, [sample({3}, :f32)])

    assert_raise ArgumentError, ~r/match the given output template/, fn ->
      Rexla.jit_apply(&Nx.runtime_call(&1, &1, fn a, _ -> Nx.as_type(a, :f32) end), [1])
    end
  end
end
