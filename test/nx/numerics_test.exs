defmodule Rexla.NumericsTest do
  # Cases where the reference raises or is wrong, and cases that other backends got wrong.
  use Rexla.Case, async: true
  import Nx.Defn

  test "NaN propagates, and wins argmax and argmin" do
    a = plain([1.0, :nan, 2.0])
    assert_gives(&{Nx.argmax(&1), Nx.argmin(&1)}, [a], {plain(1), plain(1)})
    assert_gives(&{Nx.reduce_max(&1), Nx.reduce_min(&1)}, [a], {plain(:nan), plain(:nan)})
    ones = plain([1.0, :nan, 1.0])
    assert_gives(&{Nx.min(&1, 1), Nx.clip(&1, 0, 1), Nx.sign(&1)}, [a], {ones, ones, ones})
  end

  test "float edge cases have their IEEE values" do
    assert_gives(&Nx.log/1, [plain([0, -1])], plain([:neg_infinity, :nan]))
    assert_gives(&Nx.divide(&1, 0), [plain([1.0, 0.0])], plain([:infinity, :nan]))
    assert_gives(&Nx.exp/1, [plain(1000.0)], plain(:infinity))
    assert_gives(&Nx.sigmoid/1, [plain(-1000.0)], plain(0.0))
    assert_gives(&Nx.multiply(&1, 0.5), [plain(2.0 ** -140)], plain(2.0 ** -141))
    a = plain([1.0, 2.0, 3.0])
    assert_gives(&Nx.clip/3, [a, plain(:neg_infinity), plain(:infinity)], a)
  end

  test "integers wrap and never trap" do
    assert_gives(&Nx.pow(&1, 64), [plain(2, :s64)], plain(0, :s64))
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
    a = plain([1.001, 1.00390625, 1.01171875, 1.007])
    assert_gives(there_and_back, [a], plain([1.0, 1.0, 1.015625, 1.0078125]))
    tenth = &Nx.as_type(Nx.multiply(&1, 0.1), :f32)
    assert_gives(tenth, [plain(1.0, :bf16)], plain(0.10009765625))
    assert_gives(fn -> Nx.tensor(1, type: :bf16) end, [], plain(1.0, :bf16))
  end

  test "no multiply is contracted with an add" do
    fun = &Nx.add(Nx.multiply(&1, &3), Nx.multiply(&2, &3))
    assert_gives(fun, [plain(1.0e20), plain(-1.0e20), plain(1.0e10)], plain(0.0))
  end

  test "contracted axes pair up in the order given" do
    assert_gives(
      fn -> Nx.dot(Nx.iota({2, 3}), [0, 1], Nx.iota({3, 2}), [1, 0]) end,
      [],
      plain(50)
    )
  end

  test "indices of any type clamp" do
    assert_gives(&Nx.eye(4)[[&1, &2]], [plain(2, :u32), plain(0, :s64)], plain(0))
    a = plain([10, 20, 30])
    assert_gives(&Nx.take/2, [a, plain([4_294_967_295], :u32)], plain([30]))
    assert_gives(&Nx.take/2, [a, plain([-1, 3], :s8)], plain([10, 30]))
    assert_gives(&Nx.slice(&1, [&2], [1]), [a, plain(2 ** 64 - 1, :u64)], plain([30]))
  end

  test "padding keeps a small type" do
    assert_gives(&Nx.pad(&1, 0, [{0, 1, 0}]), [plain([1, 5], :s8)], plain([1, 5, 0], :s8))
  end

  defnp draws(key), do: key |> Nx.Random.normal(shape: {1500}, type: :f16) |> elem(0)

  test "random bits are the reference's, and f16 draws are finite" do
    key = reference(fn -> Nx.Random.key(42) end, [])
    assert_agrees(&Nx.Random.randint(&1, 0, 1000, shape: {5}), [key])
    assert key |> Rexla.jit(&draws/1).() |> Nx.to_flat_list() |> Enum.all?(&is_float/1)
  end
end
