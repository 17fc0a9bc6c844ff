defmodule RexlaTest do
  # These count traces, and code that another test replaces would add some.
  use Rexla.Case, async: false

  doctest Rexla

  # Reports each time that it is traced. `ballast` makes the closure as large as a model's.
  defp traced(fun, ballast \\ []) do
    test = self()

    fn arg ->
      send(test, {:traced, length(ballast)})
      fun.(arg)
    end
  end

  defp traces do
    receive do
      {:traced, _} -> 1 + traces()
    after
      0 -> 0
    end
  end

  test "a function is traced once for each signature" do
    for ballast <- [[], Enum.to_list(1..10_000)] do
      fun = traced(& &1, ballast)

      arguments = [
        plain([1, 2]),
        plain([1, 2, 3]),
        plain([1.0, 2.0]),
        Nx.rename(plain([1, 2]), [:x]),
        Nx.vectorize(plain([1, 2]), :x),
        {plain([1, 2])},
        %{a: plain([1, 2])},
        %{b: plain([1, 2])}
      ]

      for arg <- arguments ++ arguments, do: assert_close(Rexla.jit_apply(fun, [arg]), arg)
      assert traces() == length(arguments)
    end
  end

  test "closures that differ only in what they hold are different functions" do
    for size <- [1, 10_000], last <- [1, 2] do
      held = Enum.to_list(1..size) ++ [last]
      assert_close(Rexla.jit_apply(&Nx.add(&1, List.last(held)), [0]), plain(last))
    end
  end

  test "callers that miss together trace once" do
    fun = traced(&tap(Nx.negate(&1), fn _ -> Process.sleep(50) end))
    tasks = for n <- 1..8, do: Task.async(fn -> Nx.to_number(Rexla.jit_apply(fun, [n])) end)
    assert Task.await_many(tasks, :infinity) == Enum.to_list(-1..-8//-1)
    assert traces() == 1
  end

  test "compile and cached? share jit's cache" do
    {fun, template} = {traced(&Nx.negate/1), Nx.template({2}, :s32)}
    refute Rexla.cached?(fun, [template])
    compiled = Rexla.compile(fun, [template])
    assert Rexla.cached?(fun, [plain([1, 2])])
    refute Rexla.cached?(fun, [template], precision: :highest)
    assert_close(compiled.(plain([1, 2])), plain([-1, -2]))
    assert_close(Rexla.jit(fun).(plain([3, 4])), plain([-3, -4]))
    assert traces() == 1
  end

  test "results may be constants, arguments, repeats or nothing" do
    assert_close(
      Rexla.jit_apply(&{1, &1, &1, %{}}, [2.5]),
      {plain(1), plain(2.5), plain(2.5), %{}}
    )

    assert Rexla.jit_apply(fn _ -> {} end, [1]) == {}
  end

  test "an argument that is not used is not read" do
    assert_close(Rexla.jit_apply(fn _, b -> b end, [Nx.template({2}, :c64), 1]), plain(1))
  end

  test "shared nodes are visited once" do
    fun = fn a -> Enum.reduce(1..200, a, fn _, a -> Nx.max(a, Nx.negate(a)) end) end
    assert_close(Rexla.jit_apply(fun, [plain([-2, 3])]), plain([2, 3]))
  end

  @tag :host_only
  test "a closure may hold an expression with shared nodes, as a stage of a graph does" do
    for depth <- [3, 60, 61, 60] do
      doubled = fn x -> Enum.reduce(1..depth, x, fn _, x -> Nx.add(x, x) end) end
      expression = Nx.Defn.debug_expr(doubled).(1.0)
      stage = fn _ -> expression end
      assert Nx.to_number(Rexla.jit_apply(stage, [1.0])) == 2 ** depth
      assert Rexla.cached?(stage, [1.0]) == (depth == 3)
    end
  end

  test "a very long chain compiles" do
    fun = fn a -> Enum.reduce(1..20_000, a, fn _, sum -> Nx.subtract(sum, a) end) end
    assert_close(Rexla.jit_apply(fun, [plain([1, 2])]), plain([-19_999, -39_998]))
  end

  test "a process does not keep a function that holds a large tensor" do
    kept = fn size ->
      held = Nx.iota({size})
      Rexla.jit_apply(&Nx.add(&1, Nx.size(held)), [1])
      length(Process.get(Rexla.Recent, %{})[Rexla.Jit] || [])
    end

    assert {kept.(40_000), kept.(4), kept.(40_001)} == {0, 1, 1}
  end

  test "a large closure is known again in another process" do
    fun = traced(&Nx.negate/1, Enum.to_list(1..10_000))
    for _ <- 1..3, do: Task.await(Task.async(fn -> Rexla.jit_apply(fun, [1]) end), :infinity)
    assert traces() == 1
  end

  test "explain counts kernels, launches and bytes, and prints them" do
    a = Nx.template({64, 64}, :f32)

    explanation =
      Rexla.explain(&(&1 |> Nx.dot(&1) |> Nx.dot(&2)), [a, Nx.template({64, 8}, :f32)])

    assert %{kernels: [%{ops: ["dot"], launches: 1}, _], launches: 2} = explanation
    assert explanation.peak_bytes == (64 * 64 + 64 * 8) * 4

    assert inspect(explanation) == """
           #Rexla.Explanation<
             2 kernels, 2 launches, peak 18.0 KiB
             #  kernel    launches  result          reads    writes  ops
             0  contract         1  f32[64][64]  16.0 KiB  16.0 KiB  dot
             1  contract         1  f32[64][8]   18.0 KiB  2.00 KiB  dot
           >\
           """
  end

  test "to_ptx needs no GPU, and refuses a card that is too old" do
    args = [Nx.template({100}, :f32)]
    assert [ptx] = Rexla.to_ptx(&Nx.exp/1, args, capability: {5, 2}, cuda: {12, 5})
    assert ptx =~ ".target sm_5" and ptx =~ ".entry"
    assert_raise ArgumentError, fn -> Rexla.to_ptx(&Nx.exp/1, args, capability: {2, 0}) end
  end
end
