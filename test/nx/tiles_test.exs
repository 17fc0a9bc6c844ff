defmodule Rexla.TilesTest do
  # Kernels of many tiles, the last of each plane short. A thread may start on any of them, and
  # finds in its scratch memory what the kernel before left there.
  use Rexla.Case, async: true

  @calls if Rexla.Client.fetch!().platform == :host, do: 60, else: 1

  defp wrong_calls(fun, args, expected) do
    other = if @calls > 1, do: Nx.iota({300, 300}, type: :f32), else: Nx.iota({2, 2})

    Enum.count(1..@calls, fn _ ->
      Nx.dot(other, other)
      Nx.to_binary(apply(fun, args)) != expected
    end)
  end

  test "a map that repeats a short row" do
    fun = Rexla.jit(fn x, p, b -> x |> Nx.add(p) |> Nx.add(b) |> Nx.sin() end)
    args = [Nx.broadcast(1.0, {201, 77, 20}), Nx.broadcast(2.0, {77, 20})]
    args = args ++ [Nx.broadcast(-3.0, {20})]
    assert wrong_calls(fun, args, <<0::size(201 * 77 * 20 * 32)>>) == 0
  end

  test "a gather whose positions repeat a short row" do
    shape = {17, 31, 63}
    args = [Nx.iota(shape), Nx.subtract(30, Nx.iota(shape, axis: 1))]

    expected =
      for plane <- 0..16, row <- 30..0//-1, column <- 0..62, into: <<>> do
        <<(plane * 31 + row) * 63 + column::32-native>>
      end

    assert wrong_calls(&Nx.take_along_axis(&1, &2, axis: 1), args, expected) == 0
  end
end
