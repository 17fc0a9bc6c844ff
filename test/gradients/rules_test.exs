defmodule Rexla.Gradients.RulesTest do
  # The gradient rules that Rexla mends, where random programs do not reach: constant cotangents, which
  # Nx folds, extreme values, and code that only looks like a rule.
  use Rexla.Case, async: true

  import Nx.Defn

  defp gradient(fun, x), do: Rexla.jit_apply(&Nx.Defn.grad(&1, fun), [plain(x)])

  test "a rule is mended in a program that has a block with options" do
    fun = fn x ->
      scale = fn _, a, options -> Nx.multiply(a, options[:by]) end
      scaled = Nx.block(%Rexla.CustomBlock{}, [x, [by: 2]], x, scale)
      Nx.add(scaled, Nx.Defn.grad(x, &Nx.sum(Nx.sigmoid(&1))))
    end

    assert_close(Rexla.jit_apply(fun, [plain([0.0, -100.0])]), plain([0.25, -200.0]))
  end

  describe "clip" do
    test "passes a constant cotangent on once" do
      x = [-2.0, 0.25, 0.5, 2.0]
      clip = &Nx.clip(&1, 0, 1)

      assert_close(gradient(&Nx.mean(clip.(&1)), x), plain([0.0, 0.25, 0.25, 0.0]))
      assert_close(gradient(&Nx.multiply(clip.(&1), 3), 0.5), plain(3.0))

      scaled =
        &(&1 |> Nx.multiply(2) |> Nx.subtract(0.25) |> clip.() |> Nx.sum() |> Nx.multiply(3))

      assert_close(gradient(scaled, x), plain([0.0, 6.0, 6.0, 0.0]))

      squared = &Nx.multiply(Nx.sum(clip.(Nx.multiply(&1, &1))), 3)
      assert_close(gradient(squared, x), plain([0.0, 1.5, 3.0, 0.0]))
      assert_close(gradient(&Nx.mean(Nx.pow(clip.(&1), 2)), x), plain([0.0, 0.125, 0.25, 0.0]))
    end

    test "passes on a cotangent that is its own operand" do
      found = gradient(&Nx.sum(Nx.multiply(&1, Nx.clip(&1, -1, 1))), [-2.0, 0.25, 0.5, 2.0])
      assert_close(found, plain([-1.0, 0.5, 1.0, 1.0]))

      limited = &then(&1[2..4], fn x -> Nx.sum(Nx.multiply(x, Nx.clip(x, &1[0], &1[1]))) end)
      found = gradient(limited, [-1.0, 1.0, -2.0, 0.25, 3.0])
      assert_close(found, plain([-2.0, 3.0, -1.0, 0.5, 1.0]))
    end

    test "passes on a cotangent that equals a limit" do
      assert_close(gradient(&Nx.multiply(Nx.clip(&1, 0.0, 6.0), 6.0), 1.0), plain(6.0))
    end

    defn gated(x, v), do: v * Nx.select(x > 0 &&& x < 1, v, 0.0)
    defn halved(x, v), do: v * Nx.select(x > 0 &&& x < 1, 0.5, 0.0)

    test "is not seen in a user's own masks" do
      for x <- [0.5, [0.5]],
          {fun, value, slope} <- [{&gated/2, 9.0, 6.0}, {&halved/2, 1.5, 0.5}] do
        both = &value_and_grad({&1, &2}, fn {x, v} -> Nx.sum(fun.(x, v)) end)
        assert {found, {_, dv}} = Rexla.jit_apply(both, [plain(x), 3.0])
        assert_close({found, dv}, {plain(value), plain(slope)})
        assert_close(Rexla.jit_apply(&Nx.sum(fun.(&1, &2)), [plain(x), 3.0]), plain(value))
      end
    end

    test "has the right second derivative, or raises with the remedy" do
      slope = &Nx.Defn.grad(&1, fn x -> Nx.pow(Nx.clip(x, 0, 1), 3) end)

      if Version.match?(to_string(Application.spec(:nx, :vsn)), "~> 0.12.0"),
        do: assert_raise(ArgumentError, ~r/Use Nx.min/, fn -> gradient(slope, 0.5) end),
        else: assert_close(gradient(slope, 0.5), plain(3.0))
    end
  end

  test "a saturated sigmoid has a finite slope" do
    found = gradient(&Nx.sigmoid/1, [-1000.0, -80.0, 0.0, 80.0, 1000.0])
    assert_close(found, plain([0.0, :math.exp(-80), 0.25, :math.exp(-80), 0.0]))
  end

  test "a dilated pool's gradient goes to its winners" do
    pool = &Nx.sum(Nx.window_max(&1, {2}, strides: [2], window_dilations: [2]))
    found = Rexla.jit_apply(&value_and_grad(&1, pool), [plain([1.0, 9.0, 2.0, 9.0, 3.0])])
    assert_close(found, {plain(5.0), plain([0.0, 0.0, 1.0, 0.0, 1.0])})
  end

  test "pools that Nx's gradient does not tell apart raise, with the remedy" do
    pool = &Nx.window_max(&1, {2}, strides: [2], window_dilations: [&2])

    assert_raise ArgumentError, ~r/an operand of its own/, fn ->
      gradient(&Nx.multiply(pool.(&1, 1), pool.(&1, 2)), [1.0, 9.0, 2.0, 9.0, 3.0])
    end
  end

  test "padding does not win in the second derivative of a pool" do
    pool = &Nx.sum(Nx.pow(Nx.window_max(&1, {3}, padding: :same), 2))
    found = gradient(&Nx.sum(Nx.Defn.grad(&1, pool)), [-3.0, -1.0, -2.0, -4.0])
    assert_close(found, plain([0.0, 6.0, 2.0, 0.0]))
  end
end
