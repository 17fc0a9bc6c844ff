defmodule Rexla.NumericsTest do
  # Cases where the reference raises or is wrong.
  use Rexla.Case, async: true

  test "NaN propagates" do
    a = plain([1.0, :nan, 2.0])
    ones = plain([1.0, :nan, 1.0])
    assert_gives(&{Nx.min(&1, 1), Nx.clip(&1, 0, 1), Nx.sign(&1)}, [a], {ones, ones, ones})
  end

  test "float edge cases have their IEEE values" do
    assert_gives(&Nx.divide(&1, 0), [plain([1.0, 0.0])], plain([:infinity, :nan]))
    assert_gives(&Nx.exp/1, [plain(1000.0)], plain(:infinity))
    assert_gives(&Nx.sigmoid/1, [plain(-1000.0)], plain(0.0))
    assert_gives(&Nx.multiply(&1, 0.5), [plain(2.0 ** -140)], plain(2.0 ** -141))
  end

  test "integers wrap and never trap" do
    fun = &{Nx.quotient(&1, &2), Nx.remainder(&1, &2)}
    least = -(2 ** 31)
    assert_gives(fun, [plain([7, least]), plain([0, -1])], {plain([-1, least]), plain([7, 0])})
    fun = &{Nx.left_shift(&1, &2), Nx.right_shift(&1, &2)}
    assert_gives(fun, [plain([-8, 8]), plain([32, -1])], {plain([0, 0]), plain([-1, 0])})
  end

  test "floats saturate when they become integers" do
    a = plain([-1.9, 300.0, :neg_infinity, :nan])
    assert_gives(&Nx.as_type(&1, :s8), [a], plain([-1, 127, -128, 0], :s8))
  end

  test "narrowing rounds to nearest even, also for constants and inside a kernel" do
    there_and_back = &(&1 |> Nx.as_type(:bf16) |> Nx.as_type(:f32))
    a = plain([1.00390625, 1.01171875, 1.007])
    assert_gives(there_and_back, [a], plain([1.0, 1.015625, 1.0078125]))
    tenth = &Nx.as_type(Nx.multiply(&1, 0.1), :f32)
    assert_gives(tenth, [plain(1.0, :bf16)], plain(0.10009765625))
  end
end
