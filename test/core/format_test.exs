defmodule Rexla.FormatTest do
  use ExUnit.Case, async: true
  alias Rexla.Format

  test "a quantity takes the largest unit that leaves it at least 1, after rounding" do
    assert Enum.map([0, 1023, 1024, 10_239, 1024 ** 2 - 1, 1000 * 1024, 2 ** 70], &Format.bytes/1) ==
             ["0 B", "1023 B", "1.00 KiB", "10.0 KiB", "1.00 MiB", "1000 KiB", "1048576 PiB"]

    assert Enum.map([0.25, 999.7, 2_500_000], &Format.duration/1) ==
             ["0.25 µs", "1.00 ms", "2.50 s"]

    assert {Format.count(12), Format.count(2.1e9, "FLOP")} == {"12", "2.10 GFLOP"}
  end

  test "nouns and tensors" do
    assert [Format.plural(1, "launch"), Format.plural(0, "launch"), Format.plural(2, "kernel")] ==
             ["1 launch", "0 launches", "2 kernels"]

    assert Enum.map([{{:bf, 16}, {2, 3}}, {{:f8_e4m3fn, 8}, {}}], &Format.tensor/1) ==
             ["bf16[2][3]", "f8_e4m3fn"]
  end

  test "a table aligns characters and not bytes" do
    assert Format.table([["µs", 1, "a"], ["x", 100, ""]], [:left, :right, :left]) ==
             ["µs    1  a", "x   100"]
  end
end
