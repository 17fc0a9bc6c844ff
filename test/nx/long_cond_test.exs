defmodule Rexla.LongCondTest do
  # A `cond` of many clauses, which is flat however many it has.
  use Rexla.Case, async: true
  import Nx.Defn
  alias Nx.Defn.{Expr, Kernel}

  clauses = Enum.map_join(1..70, "\n", &"x < #{&1} -> x * x * #{&1}")
  source = "defn seventy(x) do\ncond do\n#{clauses}\ntrue -> -x\nend\nend"
  Code.eval_string(source, [], __ENV__)

  defn summed(x) do
    {sum, _} = while({sum = 0.0, x}, _ <- 1..3, do: {sum + seventy(x), x + 30})
    sum
  end

  defp thousand(x),
    do: Expr.cond(for(at <- 1..1000, do: {Nx.less(x, at), Nx.multiply(x, at)}), Nx.negate(x))

  defp counted(x, name), do: Kernel.hook(x, &send(self(), {name, Nx.to_number(&1)}))
  defp messages, do: for(_ <- elem(Process.info(self(), :messages), 1), do: receive(do: (m -> m)))

  test "the first clause that passes is chosen, or else the last" do
    for {x, expected} <- [
          {0.5, 0.25},
          {1.5, 4.5},
          {35.0, 44_100.0},
          {69.0, 333_270.0},
          {70.0, -70.0}
        ],
        do: assert_gives(&seventy/1, [plain(x)], plain(expected))
  end

  test "its gradient is the chosen clause's, in a loop too" do
    for {x, expected} <- [{0.5, 1.0}, {35.0, 2520.0}, {69.0, 9660.0}, {70.0, -1.0}] do
      found = Rexla.jit_apply(&Nx.Defn.grad(&1, fn x -> seventy(x) end), [x])
      assert_close(found, plain(expected))
    end

    found = Rexla.jit_apply(&Nx.Defn.value_and_grad(&1, fn x -> summed(x) end), [20.0])
    assert_close(found, {plain(8400.0 + 127_500 - 80), plain(840.0 + 5100 - 1)})
  end

  test "a thousand clauses" do
    for {x, expected} <- [{0, 0}, {511, 261_632}, {999, 999_000}, {1000, -1000}],
        do: assert_close(Rexla.jit_apply(&thousand/1, [x]), plain(expected))
  end

  test "vectorized predicates, which Nx nests" do
    x = Nx.vectorize(plain([0.5, 60.0, 69.0, 70.0]), :x)
    expected = Nx.vectorize(plain([0.25, 219_600.0, 333_270.0, -70.0]), :x)
    assert_close(Rexla.jit_apply(&seventy/1, [x]), expected)
    assert_close(Rexla.jit_apply(&seventy/1, [x], checks: [:nan, :bounds]), expected)
  end

  test "no later predicate and no other body runs, and what clauses share runs once" do
    fun = fn x ->
      {clauses, last} =
        Enum.map_reduce(1..70, x, fn at, before ->
          next = before |> Nx.add(1) |> counted(:predicate)
          {{Nx.greater(next, 70), {counted(Nx.multiply(next, at), :body), before}}, next}
        end)

      Expr.cond(clauses, {last, x})
    end

    assert_close(Rexla.jit_apply(fun, [68]), {plain(213), plain(70)})
    assert messages() == [predicate: 69, predicate: 70, predicate: 71, body: 213]
    assert_close(Rexla.jit_apply(fun, [0]), {plain(70), plain(0)})
    assert messages() == for(at <- 1..70, do: {:predicate, at})
  end

  # It never ends for a negative odd number.
  defn count_down(x) do
    while {steps = 0, x}, x != 0, do: {steps + 1, x - 2}
  end

  test "a loop in a later predicate does not run, and its results reach later clauses" do
    fun = fn x ->
      {steps, rest} = count_down(x)
      later = for at <- 1..70, do: {Nx.equal(steps, at), Nx.add(rest, 10 * at)}
      Expr.cond([{Nx.less(x, 0), x} | later], steps)
    end

    for {x, expected} <- [{-1, -1}, {2, 10}, {100, 500}, {200, 100}],
        do: assert_close(Rexla.jit_apply(fun, [x]), plain(expected))
  end

  test "long ones inside the bodies and the predicates of a long one" do
    fun = fn x ->
      inner = &seventy(Nx.subtract(x, &1))
      Expr.cond(for(at <- 1..5, do: {Nx.less(inner.(at), 1), inner.(-at)}), x)
    end

    for {x, expected} <- [{1.0, 12.0}, {4.0, 576.0}, {9.0, 9.0}],
        do: assert_close(Rexla.jit_apply(fun, [x]), plain(expected))
  end
end
