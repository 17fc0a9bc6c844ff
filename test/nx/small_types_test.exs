defmodule Rexla.SmallTypesTest do
  # The 8-bit floats, and the integers of 2 and 4 bits.
  use Rexla.Case, async: true

  test "small integers keep their packing in reads, copies, views and inspect" do
    a = Nx.tensor([1, -2, 7, -8, 0], type: :s4)
    assert Nx.to_binary(a) == <<1::4, -2::4, 7::4, -8::4, 0::4>>
    assert Nx.to_binary(a, limit: 3) == <<1::4, -2::4, 7::4>>
    assert inspect(a, limit: 2) == "#Nx.Tensor<\n  s4[5]\n  [1, -2, ...]\n>"
    assert Nx.backend_copy(a) == plain([1, -2, 7, -8, 0], :s4)
    assert Nx.to_flat_list(Nx.bitcast(a, :u4)) == [1, 14, 7, 8, 0]
    assert Nx.to_flat_list(Nx.broadcast(Nx.s2(-2), {3})) == [-2, -2, -2]
  end

  test "small integers wrap, as operands, constants and the results of callbacks" do
    for type <- [:s2, :u2, :s4, :u4] do
      constant = plain([1, 0, 1], type)

      fun = fn a ->
        twice = Nx.runtime_call(a, a, fn a, _ -> Nx.backend_copy(Nx.add(a, a)) end)
        {Nx.subtract(Nx.add(twice, a), constant), Nx.sum(a), Nx.reverse(a), Nx.less(a, 1)}
      end

      assert_agrees(fun, [plain([1, 1, 0], type)])
    end
  end

  test "8-bit floats round to nearest even, and e4m3fn saturates" do
    a = plain([1.0625, 1.1875, 1.125, 1.375, 1.0e6, -1.0e6, :nan])
    fun = &{Nx.as_type(Nx.as_type(&1, :f8), :f32), Nx.as_type(Nx.as_type(&1, :f8_e4m3fn), :f32)}

    expected =
      {plain([1.0, 1.25, 1.0, 1.5, :infinity, :neg_infinity, :nan]),
       plain([1.0, 1.25, 1.125, 1.375, 448.0, -448.0, :nan])}

    assert_gives(fun, [a], expected)
  end

  test "8-bit floats compute, and accumulate in f32" do
    for type <- [:f8, :f8_e4m3fn] do
      a = plain([0.5, -1.0, 2.0], type)
      assert_agrees(&{Nx.multiply(&1, &1), Nx.reduce_max(&1), Nx.greater(&1, 0)}, [a])
      ones = plain(List.duplicate(1, 64), type)
      assert_gives(&{Nx.sum(&1), Nx.dot(&1, &1)}, [ones], {plain(64, type), plain(64, type)})
    end
  end
end
