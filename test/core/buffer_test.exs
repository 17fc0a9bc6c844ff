defmodule Rexla.BufferTest do
  use ExUnit.Case, async: true
  alias Rexla.Buffer

  doctest Buffer

  defp bytes(count), do: for(n <- 1..count, into: <<>>, do: <<rem(n, 251)>>)

  test "bytes come back as they went, on both sides of each size threshold" do
    for count <- [1, 64, 65, 262_144, 262_145] do
      data = bytes(count)
      buffer = Buffer.from_binary(data, {:u, 8}, {count})
      assert Buffer.to_binary(buffer) == data
      assert buffer |> Buffer.copy(client: :host) |> Buffer.copy() |> Buffer.to_binary() == data
    end
  end

  test "a limit counts elements" do
    buffer = Buffer.from_binary(bytes(12), {:f, 32}, {3})
    assert Buffer.to_binary(buffer, limit: 0) == <<>>
    assert Buffer.to_binary(buffer, limit: 2) == bytes(8)
    assert Buffer.to_binary(buffer, limit: 9) == bytes(12)
    assert_raise ArgumentError, ~r/:limit/, fn -> Buffer.to_binary(buffer, limit: -1) end
  end

  test "a deallocated buffer raises, while its copies and binaries live on" do
    buffer = Buffer.from_binary(bytes(4096), {:u, 8}, {4096})
    copy = Buffer.copy(buffer)
    assert Buffer.deallocate(buffer) == :ok
    assert Buffer.deallocate(buffer) == :already_deallocated
    assert_raise ArgumentError, ~r/deallocated/, fn -> Buffer.to_binary(buffer) end
    assert_raise ArgumentError, ~r/deallocated/, fn -> Buffer.copy(buffer) end

    binary = Buffer.to_binary(copy)
    Buffer.deallocate(copy)
    others = for _ <- 1..8, do: Buffer.from_binary(<<0::size(4096 * 8)>>, {:u, 8}, {4096})
    assert binary == bytes(4096)
    Enum.each(others, &Buffer.deallocate/1)
  end

  test "small integers are packed in buffers, arguments, callbacks and limited reads" do
    data = <<1::2, 3::2, 0::2, 2::2, 3::2>>
    buffer = Buffer.from_binary(data, {:u, 2}, {5})
    assert Buffer.to_binary(buffer) == data
    assert Buffer.to_binary(buffer, limit: 3) == <<1::2, 3::2, 0::2>>

    executable =
      Rexla.Executable.compile("""
      graph main(%x: s4[3]) {
        %call = host_call %x id=0 results=[s4[3]]
        %y = result %call index=0
        %sum = add %x, %y
        return %sum
      }
      """)

    answer = fn [x] -> [<<Buffer.to_binary(x, limit: 2)::bitstring, -8::4>>] end
    [sum] = Rexla.Executable.run(executable, [<<-1::4, 5::4, 3::4>>], callbacks: %{0 => answer})
    assert Buffer.to_binary(sum) == <<-2::4, -6::4, -5::4>>
  end

  test "wrong sizes, shapes and types are named" do
    for {data, type, shape, message} <- [
          {<<1, 2, 3>>, {:f, 32}, {1}, "a f32[1] has 4 bytes, not 3"},
          {<<>>, {:u, 8}, {0}, "has an axis with no elements"},
          {<<1>>, {:u, 8}, [1], "expected a shape such as {2, 3}"},
          {<<1>>, :u8, {1}, "expected a type such as {:f, 32}"},
          {<<1::4>>, {:u, 8}, {1}, "expected"},
          {<<1::4>>, {:u, 4}, {2}, "has 8 bits, not 4"},
          {<<0::32>>, {:c, 32}, {}, "expected a type such as {:f, 32}"}
        ] do
      error = assert_raise ArgumentError, fn -> Buffer.from_binary(data, type, shape) end
      assert error.message =~ message
    end
  end
end
