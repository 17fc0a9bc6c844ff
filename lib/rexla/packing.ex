defmodule Rexla.Packing do
  @moduledoc false
  # Integers of 2 and 4 bits are packed in a caller's bitstring, high bits first, and have a byte
  # each on a device. All bytes pass through here on their way in and out.

  alias Rexla.{Buffer, Collector, Native}

  @doc "The bytes that a device holds for the elements in `data`."
  @spec to_device(bitstring(), {Buffer.type(), Buffer.shape()}) :: bitstring()
  def to_device(data, {{kind, bits} = type, shape}) when kind in [:s, :u] and bits in [2, 4] do
    count = Tuple.product(shape)

    if bit_size(data) != count * bits do
      raise ArgumentError,
            "a tensor of type #{inspect(type)} and shape #{inspect(shape)} has " <>
              "#{count * bits} bits, not #{bit_size(data)}"
    end

    Collector.call!(fn -> Native.unpack(whole_bytes(data), bits, count) end)
  end

  def to_device(data, _spec), do: data

  @spec from_device(binary(), Buffer.type()) :: bitstring()
  def from_device(bytes, {_, bits}) when bits < 8 do
    size = byte_size(bytes) * bits
    packed = Collector.call!(fn -> Native.pack(bytes, bits) end)
    <<data::bitstring-size(^size), _::bitstring>> = packed
    data
  end

  def from_device(bytes, _type), do: bytes

  @doc "The size of one element on a device."
  @spec element_bytes(Buffer.type()) :: pos_integer()
  def element_bytes({_, bits}), do: div(bits + 7, 8)

  defp whole_bytes(data) when is_binary(data), do: data
  defp whole_bytes(data), do: <<data::bitstring, 0::size(8 - rem(bit_size(data), 8))>>
end
