defmodule Rexla.Lowering.Narrow do
  @moduledoc false
  # Operands of ops on 8- and 16-bit floats. Devices compute those in `f32`, so an operand that the
  # narrow type would lose goes straight to `f32`, and only the result is rounded.
  #
  # An integer always does. A float does only where it is out of the type's range. Any other is
  # rounded first, so it gives the same bits whether or not the backend saw it before it was rounded.

  import Rexla.Value
  alias Rexla.Value

  @f32 {:f, 32}

  @doc "Calls `build` with `args` in the type to compute `out` in, and with `out` in that type."
  @spec compute([Value.t()], Value.spec(), ([Value.t()], Value.spec() -> Value.t())) :: Value.t()
  def compute(args, {type, shape} = out, build) do
    if narrow?(type) and Enum.any?(args, &could_lose?(type, &1)),
      do: args |> Enum.map(&widen(&1, type)) |> build.({@f32, shape}) |> convert(type),
      else: args |> Enum.map(&convert(&1, type)) |> build.(out)
  end

  @doc "As `compute/3` for a sum, which then remembers its value in `f32` if it could overflow."
  @spec sum([Value.t()], Value.spec(), ([Value.t()], Value.spec() -> Value.t())) :: Value.t()
  def sum(args, {type, shape} = out, build) do
    unrounded = if range(type), do: build.(Enum.map(args, &convert(&1, @f32)), {@f32, shape})
    %{compute(args, out, build) | unrounded: unrounded}
  end

  @doc """
  The operands of a division whose result has `type`. A mean is in range even where its sum is not,
  so sums are taken before they overflow. The divisor of a softmax is not: fusion has to find it
  as it is, and under attention keeps it in `f32` anyway.
  """
  @spec quotient_operands([Value.t()], Nx.Type.t()) :: [Value.t()]
  def quotient_operands([a, b], type),
    do: [
      before_overflow(a, type),
      if(exponentials?(b.unrounded), do: b, else: before_overflow(b, type))
    ]

  defp before_overflow(%{unrounded: nil} = value, _type), do: value
  defp before_overflow(%{type: type} = sum, type), do: sum.unrounded
  defp before_overflow(sum, _wider), do: round_within_range(sum.unrounded, sum.type)

  defp exponentials?(%{op: op, args: [a]}) when op in [:reshape, :sum, :convert],
    do: exponentials?(a)

  defp exponentials?(value), do: match?(%{op: :exp}, value)

  defp narrow?({_, bits} = type), do: bits < 32 and Nx.Type.float?(type)

  defp could_lose?({_, bits} = type, %{type: {_, own_bits} = own} = value) do
    cond do
      Nx.Type.integer?(own) -> not fits?(value, type)
      number = number(value) -> out_of_range?(number, type)
      true -> own != type and own_bits >= bits and range(type) != nil
    end
  end

  defp widen(value, type) do
    cond do
      Nx.Type.integer?(value.type) -> convert(value, @f32)
      not could_lose?(type, value) -> value |> convert(type) |> convert(@f32)
      number = number(value) -> constant(number, {@f32, value.shape})
      true -> value |> convert(@f32) |> round_within_range(type)
    end
  end

  defp round_within_range(%{shape: shape} = value, type) do
    {underflow, overflow} = range(type)
    {size, flags} = {new(:abs, [value], spec(value)), {{:u, 8}, shape}}
    above = new(:greater, [size, constant(underflow, {@f32, {}})], flags)
    below = new(:less, [size, constant(overflow, {@f32, {}})], flags)
    rounded = value |> convert(type) |> convert(@f32)
    new(:select, [new(:bitwise_and, [above, below], flags), rounded, value], spec(value))
  end
end
