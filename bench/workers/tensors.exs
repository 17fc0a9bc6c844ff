defmodule Bench.Tensors do
  @moduledoc "Makes inputs and digests of results on the device, as `peer.py` describes."

  import Nx.Defn

  @sampled 4096

  @spec make(map() | list()) :: Nx.Container.t()
  def make(%{shape: shape, type: type} = input) when type in ~w(s32 s8) do
    opts = [shape: List.to_tuple(shape)]
    x = integers(Nx.u32(input.start), input.first, input.count, opts)
    if type == "s8", do: Nx.as_type(x, :s8), else: x
  end

  def make(%{shape: shape} = input) do
    opts = [shape: List.to_tuple(shape), type: String.to_atom(input.type)]
    x = floats(Nx.u32(input.start), input.spread / 2 ** 23, input.centre, opts)
    if input[:diagonal], do: symmetric(x, input.diagonal), else: x
  end

  def make(list) when is_list(list), do: list |> Enum.map(&make/1) |> List.to_tuple()
  def make(map), do: Map.new(map, fn {key, input} -> {key, make(input)} end)

  @spec digest(Nx.Tensor.t() | tuple()) :: [map()]
  def digest(tuple) when is_tuple(tuple), do: tuple |> Tuple.to_list() |> Enum.flat_map(&digest/1)
  def digest(%{type: {:c, _}} = x), do: digest({Nx.real(x), Nx.imag(x)})

  def digest(x) do
    size = Nx.size(x)
    places = for k <- 0..(min(size, @sampled) - 1), do: size - 1 - rem(k * 2_654_435_761, size)
    {values, mean} = sample(x, Nx.tensor(places))
    [%{shape: Tuple.to_list(x.shape), values: Nx.to_list(values), mean: Nx.to_number(mean)}]
  end

  defn integers(start, first, count, opts \\ []),
    do: first + Nx.remainder(bits(start, opts), count)

  defn floats(start, step, centre, opts \\ []),
    do: Nx.as_type(Nx.as_type(bits(start, opts) - 8_388_608, :f32) * step + centre, opts[:type])

  defn symmetric(x, diagonal), do: x + Nx.transpose(x) + diagonal * Nx.eye(Nx.shape(x))

  defn sample(x, places),
    do: {Nx.take(Nx.reshape(x, {Nx.size(x)}), places), Nx.mean(Nx.abs(Nx.as_type(x, :f32)))}

  defnp bits(start, opts) do
    x = Nx.iota(opts[:shape], type: :u32) + start
    x = Nx.bitwise_xor(x, x >>> 16) * Nx.u32(0x21F0AAAD)
    x = Nx.bitwise_xor(x, x >>> 15) * Nx.u32(0x735A2D97)
    Nx.as_type(Nx.bitwise_xor(x, x >>> 15) >>> 8, :s32)
  end
end
