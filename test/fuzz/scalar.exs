defmodule Rexla.Fuzz.Scalar do
  @moduledoc false
  # One element of an elementwise op: `Nx.BinaryBackend`'s answer, unless one of Rexla's numerical
  # rules replaces it, or the reference is known to be wrong there.

  alias Rexla.Fuzz.{Numbers, Ops}

  @functions [:pow, :atan2 | Ops.functions()]
  @comparisons ~w(equal not_equal less less_equal greater greater_equal)a
  @exact 2 ** 53
  @complex_arithmetic [:add, :subtract, :multiply, :divide, :abs, :sign | @functions]

  @doc "`types` are those of the operands, and `type` is the result's."
  @spec expect(atom(), [Numbers.element()], [Nx.Type.t()], Nx.Type.t()) ::
          Rexla.Fuzz.Oracle.expectation()
  def expect(op, elements, types, type) do
    if op in @complex_arithmetic and Nx.Type.complex?(hd(types)) do
      complex(op, elements, types, type)
    else
      result = rule(op, elements, type) || reference(op, elements, types)
      if result == :any, do: :any, else: within(Numbers.result(result, type), op, type)
    end
  end

  defp reference(:clip, [a, low, high], [type | _]),
    do: reference(:min, [reference(:max, [a, low], [type, type]), high], [type, type])

  defp reference(op, elements, types) do
    Nx.to_number(apply(Nx, op, Enum.zip_with(elements, types, &Nx.tensor(&1, type: &2))))
  rescue
    _ -> :any
  end

  # The documented bounds, with room for the reference's own error where it has no bits to spare.
  defp within(result, op, type) do
    ulps = Map.get(%{{:f, 64} => 6, {:f, 32} => 2}, type, 1)

    if op in @functions and is_float(result),
      do: {result, ulps * Numbers.ulp(result, type)},
      else: {result, 0}
  end

  defp rule(:quotient, [_, 0], _type), do: -1
  defp rule(:remainder, [a, 0], _type), do: a
  defp rule(:left_shift, [_, by], {_, bits}) when by not in 0..(bits - 1)//1, do: 0

  defp rule(:right_shift, [a, by], {_, bits}) when by not in 0..(bits - 1)//1,
    do: if(a < 0, do: -1, else: 0)

  defp rule(:pow, [_, by], _type) when is_integer(by) and by not in 0..300, do: :any
  defp rule(op, [a, b], _type) when op in [:pow, :atan2] and (is_atom(a) or is_atom(b)), do: :any
  defp rule(:atan2, [-0.0, x], _type) when is_float(x), do: :math.atan2(-0.0, x)
  defp rule(:sign, [:nan], _type), do: :nan
  defp rule(op, [:infinity], _type) when op in [:sign, :tanh], do: 1.0
  defp rule(op, [:neg_infinity], _type) when op in [:sign, :tanh], do: -1.0
  defp rule(:divide, [:infinity, -0.0], _type), do: :neg_infinity
  defp rule(:divide, [:neg_infinity, -0.0], _type), do: :infinity

  # The reference computes these two by their definitions, which cancel near 0.
  defp rule(:log1p, [a], _type) when abs(a) < 0.5, do: 2 * :math.atanh(a / (2 + a))
  defp rule(:expm1, [a], _type) when abs(a) < 1, do: 2 * :math.sinh(a / 2) * :math.exp(a / 2)

  # And this one as a power of 1/3, which no float is. One Newton step mends it.
  defp rule(:cbrt, [a], _type) when is_float(a) and a != 0 do
    root = :math.pow(abs(a), 1 / 3) * (a / abs(a))
    root + (a / (root * root) - root) / 3
  end

  # A 64-bit integer meets a float as an f64.
  defp rule(op, [a, b], _type)
       when op in @comparisons and is_integer(a) != is_integer(b) and
              ((is_integer(a) and abs(a) > @exact) or (is_integer(b) and abs(b) > @exact)),
       do: :any

  defp rule(op, elements, _type) when op in [:equal, :not_equal] do
    if :nan in Enum.flat_map(elements, &Numbers.parts/1), do: if(op == :equal, do: 0, else: 1)
  end

  defp rule(_op, _elements, _type), do: nil

  # The reference has textbook formulas, which hold for moderate numbers away from the branch cuts.
  defp complex(op, elements, types, type) do
    with true <- Enum.all?(elements, &moderate?(&1, op)),
         result when result != :any <- principal(op, elements, types),
         result = Numbers.convert(result, type),
         true <- Enum.all?(Numbers.parts(result), &is_float/1) do
      {result, slack(op, Numbers.size(result), type)}
    else
      _ -> :any
    end
  end

  defp moderate?(%Complex{re: re, im: im}, _op) when not (is_float(re) and is_float(im)),
    do: false

  defp moderate?(z, op) when op in @functions, do: Numbers.size(z) <= 4 and abs(z.im) >= 0.125
  defp moderate?(z, _op), do: Numbers.size(z) == 0 or abs(:math.log2(Numbers.size(z))) < 50

  defp principal(:sign, [z], _types) when z.re == 0 and z.im == 0, do: z
  defp principal(:sign, [z], _types), do: Complex.divide(z, Complex.abs(z))

  # The reference may give the negative of the principal value.
  defp principal(op, elements, types) when op in [:acos, :acosh] do
    with %Complex{re: re} = z when re < 0 <- reference(op, elements, types), do: Complex.negate(z)
  end

  defp principal(op, elements, types), do: reference(op, elements, types)

  defp slack(op, _size, _type) when op in [:add, :subtract], do: 0
  defp slack(op, size, type) when op not in @functions, do: 4 * Numbers.ulp(size, type)
  defp slack(op, size, {:c, 64} = type) when op != :pow, do: 8 * Numbers.ulp(max(size, 1), type)
  defp slack(_op, size, type), do: 64 * Numbers.ulp(max(size, 1), type)
end
