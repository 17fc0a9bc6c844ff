defmodule Rexla.Fuzz.Numbers do
  @moduledoc false
  # Rexla's rules of conversion, on Elixir's numbers. `Nx.BinaryBackend` truncates floats and wraps
  # them into integers, so it is only ever given numbers that their type holds exactly.

  @type element :: number() | Complex.t() | :nan | :infinity | :neg_infinity

  # Fraction bits, the least normal exponent, and the greatest finite number.
  @formats %{
    {:f8_e4m3fn, 8} => {3, -6, 448.0},
    {:f, 8} => {2, -14, 57_344.0},
    {:f, 16} => {10, -14, 65_504.0},
    {:bf, 16} => {7, -126, (2 - 2 ** -7) * 2.0 ** 127},
    {:f, 32} => {23, -126, (2 - 2 ** -23) * 2.0 ** 127},
    {:f, 64} => {52, -1022, (2 - 2 ** -52) * 2.0 ** 1023}
  }

  @spec types() :: [Nx.Type.t()]
  def types do
    integers = for kind <- [:s, :u], bits <- [2, 4, 8, 16, 32, 64], do: {kind, bits}
    integers ++ Enum.sort(Map.keys(@formats)) ++ [c: 64, c: 128]
  end

  @doc "The least and the greatest finite number."
  @spec range(Nx.Type.t()) :: {number(), number()}
  def range({:u, bits}), do: {0, 2 ** bits - 1}
  def range({:s, bits}), do: {-(2 ** (bits - 1)), 2 ** (bits - 1) - 1}
  def range(type), do: then(elem(format(type), 2), &{-&1, &1})

  @doc "The distance between neighbouring floats at `number`."
  @spec ulp(number(), Nx.Type.t()) :: float()
  def ulp(number, type) do
    {bits, least, _} = format(type)
    <<_::1, exponent::11, _::52>> = <<number * 1.0::float>>
    :math.pow(2, max(exponent - 1023, least) - bits)
  end

  @spec convert(element(), Nx.Type.t()) :: element()
  def convert(%Complex{re: re, im: im}, {:c, bits}),
    do: %Complex{re: convert(re, {:f, div(bits, 2)}), im: convert(im, {:f, div(bits, 2)})}

  def convert(number, {:c, _} = type), do: convert(%Complex{re: number, im: 0.0}, type)
  def convert(%Complex{re: re}, type), do: convert(re, type)
  def convert(number, {kind, _} = type) when kind in [:s, :u], do: integer(number, type)
  def convert(:nan, _type), do: :nan
  def convert(:infinity, type), do: overflow(1, type)
  def convert(:neg_infinity, type), do: overflow(-1, type)
  def convert(number, _type) when number == 0, do: number * 1.0
  def convert(number, {:f, 64}) when is_float(number), do: number

  def convert(number, type) do
    {_, greatest} = range(type)
    sign = if number < 0, do: -1, else: 1
    rounded = nearest(min(abs(number), 1.0e300), type)
    if rounded > greatest, do: overflow(sign, type), else: sign * rounded
  end

  @doc "What an op that adds or multiplies in `type` takes an element for."
  @spec operand(element(), Nx.Type.t()) :: element()
  def operand(number, {kind, bits} = type) when kind not in [:s, :u] and bits < 32 do
    rounded = convert(number, type)
    greatest = elem(range(type), 1)

    kept? =
      is_integer(number) or rounded == 0 or number in [:infinity, :neg_infinity] or
        (is_float(number) and abs(number) >= greatest + ulp(greatest, type) / 2)

    if kept? and (is_integer(number) or kind != :bf), do: convert(number, {:f, 32}), else: rounded
  end

  def operand(number, type), do: convert(number, type)

  @doc "Rounds the result of arithmetic, which for a narrow float is done in `f32`."
  @spec result(element(), Nx.Type.t()) :: element()
  def result(number, {kind, bits} = type) when kind not in [:s, :u] and bits < 32,
    do: number |> convert({:f, 32}) |> convert(type)

  def result(number, type), do: convert(number, type)

  @doc "A tensor on `Nx.BinaryBackend` with the shape and the vectorized axes of `like`."
  @spec tensor([element()], Nx.Type.t(), Rexla.Value.tensor()) :: Rexla.Value.tensor()
  def tensor(elements, type, like) do
    elements
    |> vector(type)
    |> Nx.reshape(Nx.devectorize(like).shape)
    |> Nx.vectorize(like.vectorized_axes)
  end

  @doc "Nx misreads the denormals of f8, so they are read and written as the top half of an f16."
  @spec elements(Rexla.Value.tensor()) :: [element()]
  def elements(%{type: {:f, 8}} = tensor) do
    halves = for <<byte <- Nx.to_binary(tensor)>>, into: <<>>, do: <<byte * 256::16-native>>
    Nx.to_flat_list(Nx.from_binary(halves, :f16, backend: Nx.BinaryBackend))
  end

  def elements(tensor), do: Nx.to_flat_list(tensor)

  defp vector(elements, {:f, 8}) do
    halves = Nx.to_binary(vector(elements, {:f, 16}))
    bytes = for <<half::16-native <- halves>>, into: <<>>, do: <<div(half, 256)>>
    Nx.from_binary(bytes, :f8, backend: Nx.BinaryBackend)
  end

  defp vector(elements, type), do: Nx.tensor(elements, type: type, backend: Nx.BinaryBackend)

  @spec parts(element()) :: [element()]
  def parts(%Complex{re: re, im: im}), do: [re, im]
  def parts(number), do: [number]

  @doc "The magnitude of the largest finite part."
  @spec size(element()) :: number()
  def size(number), do: Enum.max([0 | for(part <- parts(number), is_number(part), do: abs(part))])

  defp format(type), do: @formats[Nx.Type.to_real(type)]

  defp integer(:nan, _type), do: 0
  defp integer(:infinity, type), do: elem(range(type), 1)
  defp integer(:neg_infinity, type), do: elem(range(type), 0)

  defp integer(number, {_, bits} = type) do
    {low, high} = range(type)

    if is_float(number),
      do: number |> trunc() |> max(low) |> min(high),
      else: Integer.mod(number - low, 2 ** bits) + low
  end

  # In whole numbers, since a float cannot hold every 64-bit integer.
  defp nearest(number, type) do
    step = ulp(number, type)
    {top, bottom} = if is_float(number), do: Float.ratio(number), else: {number, 1}
    {step_top, step_bottom} = Float.ratio(step)
    {top, bottom} = {top * step_bottom, bottom * step_top}
    {steps, twice_rest} = {div(top, bottom), 2 * rem(top, bottom)}
    up? = twice_rest > bottom or (twice_rest == bottom and rem(steps, 2) == 1)
    step * if(up?, do: steps + 1, else: steps)
  end

  defp overflow(sign, {:f8_e4m3fn, 8}), do: sign * 448.0
  defp overflow(1, _type), do: :infinity
  defp overflow(-1, _type), do: :neg_infinity
end
