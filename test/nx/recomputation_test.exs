defmodule Rexla.RecomputationTest do
  use Rexla.Case, async: true

  import ExUnit.CaptureLog
  import Nx.Defn

  @layers 24

  deftransformp layers(x, w),
    do: Enum.reduce(1..@layers, x, &Nx.tanh(Nx.add(Nx.dot(&2, w), &1 / 64)))

  defn(gradient(x, w), do: grad(w, &Nx.sum(layers(x, &1))))

  defn(descend(x, w),
    do: elem(while({w, x}, _ <- 1..3, do: {w - gradient(x, w) / 1024, x}), 0)
  )

  # A layer's result follows from the product before it, which its gradient needs anyway.
  defn wide_gradient(x, w), do: grad(w, &Nx.sum(gated(x, &1)))

  deftransformp gated(x, w) do
    Enum.reduce(1..@layers, x, fn _, x -> x |> Nx.dot(w) |> then(&Nx.multiply(&1, Nx.abs(&1))) end)
  end

  defp arguments, do: [Nx.sin(Nx.iota({96, 8})), Nx.divide(Nx.cos(Nx.iota({8, 8})), 2)]

  test "a budget is kept by computing values again, and no bit changes" do
    for fun <- [&gradient/2, &descend/2] do
      plain = Rexla.explain(fun, arguments())
      budget = div(plain.peak_bytes, 2)
      thrifty = Rexla.explain(fun, arguments(), memory_budget: budget)

      assert {plain.recomputed, thrifty.peak_bytes <= budget} == {0, true}
      assert thrifty.launches == plain.launches + thrifty.recomputed
      assert thrifty.recomputed in 1..plain.launches
      assert to_string(thrifty) =~ "launches repeated"

      assert Nx.to_binary(Rexla.jit_apply(fun, arguments(), memory_budget: budget)) ==
               Nx.to_binary(Rexla.jit_apply(fun, arguments()))
    end
  end

  test "any budget above the least peak is kept, whatever is held around a loop" do
    held = fn x, w -> Nx.dot(Nx.exp(Nx.dot(x, w)), descend(Nx.sin(x), w)) end

    capture_log(fn ->
      for fun <- [&gradient/2, held] do
        peak = &Rexla.explain(fun, arguments(), memory_budget: &1).peak_bytes
        {least, most} = {peak.(0), peak.(nil)}
        assert least < most / 2

        for budget <- [most - 1, div(most + least, 2), 2 * least],
            do: assert(peak.(budget) <= budget)
      end
    end)
  end

  test "a compiled function has the plan of its own budget" do
    budget = div(Rexla.explain(&gradient/2, arguments()).peak_bytes, 2)

    for {opts, repeats?} <- [{[], false}, {[memory_budget: budget], true}, {[], false}] do
      compiled = Rexla.compile(&gradient/2, arguments(), opts)
      assert Rexla.explain(compiled, arguments()).recomputed > 0 == repeats?
    end
  end

  test "a budget that cannot be kept is logged, and the function still runs" do
    {result, log} =
      with_log(fn ->
        result = Rexla.jit_apply(&gradient/2, arguments(), memory_budget: 77)
        Process.sleep(200)
        result
      end)

    assert log =~ "over its :memory_budget of 77"
    assert Nx.to_binary(result) == Nx.to_binary(Rexla.jit_apply(&gradient/2, arguments()))
  end

  test "with no budget, a large peak is lowered where that is cheap" do
    args = [Nx.template({8192, 1024}, :f32), Nx.template({1024, 1024}, :f32)]
    explanation = Rexla.explain(&wide_gradient/2, args)
    assert explanation.recomputed > 0
    assert explanation.peak_bytes < 1.3 * @layers * 8192 * 1024 * 4
  end

  test "a budget is a whole number of bytes" do
    for bad <- [-1, 1.0e9, "1 GB", 2 ** 64] do
      assert_raise ArgumentError, ~r/:memory_budget.*bytes/, fn ->
        Rexla.jit_apply(&Nx.exp/1, [1], memory_budget: bad)
      end
    end
  end
end
