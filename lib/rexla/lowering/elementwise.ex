defmodule Rexla.Lowering.Elementwise do
  @moduledoc false
  # Elementwise ops. Arithmetic is done in the result's type. A comparison is done in a type that
  # holds both operands, so that it compares the numbers and not their roundings.

  import Rexla.Value
  alias Rexla.Lowering.Narrow
  alias Rexla.Value

  @arithmetic ~w(negate conjugate sign bitwise_not population_count count_leading_zeros sqrt rsqrt
                 cbrt exp expm1 log log1p sigmoid sin cos tan asin acos atan sinh cosh tanh asinh
                 acosh atanh erf erfc erf_inv floor ceil round add subtract multiply divide remainder
                 pow atan2 bitwise_and bitwise_or bitwise_xor left_shift right_shift)a
  @extremes ~w(min max clip)a
  @uncast ~w(abs real imag is_nan is_infinity bitcast)a
  @logical ~w(logical_and logical_or logical_xor)a
  @comparisons ~w(equal not_equal less less_equal greater greater_equal)a

  @spec ops() :: [atom()]
  def ops,
    do:
      @arithmetic ++
        @extremes ++ @uncast ++ @logical ++ @comparisons ++ ~w(as_type quotient select)a

  @spec lower(atom(), [Value.t()], Value.spec(), keyword()) :: Value.t()
  def lower(:as_type, [a], {type, _}, _opts), do: convert(a, type)
  def lower(:quotient, args, out, opts), do: lower(:divide, args, out, opts)
  def lower(op, args, out, _opts) when op in @uncast, do: map(op, args, out)
  def lower(op, [a, b], out, _opts) when op in @logical, do: map(op, [whole(a), whole(b)], out)

  def lower(op, [a, b], out, _opts) when op in @comparisons,
    do: compare(op, whole(a), whole(b), out)

  def lower(:cbrt, [a], {{:c, _} = type, _} = out, opts),
    do: lower(:pow, [a, constant(1 / 3, {type, {}})], out, opts)

  def lower(:sign, [a], {{:c, _} = type, shape} = out, _opts) do
    real = {Nx.Type.to_real(type), shape}
    length = new(:abs, [a], real)
    parts = for part <- [:real, :imag], do: new(:divide, [new(part, [a], real), length], real)
    new(:select, [truth(length), new(:complex, parts, out), a], out)
  end

  # Off the real line it is `-i log((x + iy) / sqrt(x² + y²))`, as in XLA.
  def lower(:atan2, args, {{:c, _} = type, shape} = out, _opts) do
    real = Nx.Type.to_real(type)
    parts = &for(a <- args, do: new(&1, [convert(a, type)], {real, a.shape}))
    off_line = map(:logical_or, parts.(:imag), {{:u, 8}, shape})
    angle = convert(map(:atan2, parts.(:real), {real, shape}), type)
    new(:select, [off_line, complex_angle(Enum.map(args, &convert(&1, type)), out), angle], out)
  end

  def lower(:divide, args, {type, _} = out, _opts),
    do: Narrow.compute(Narrow.quotient_operands(args, type), out, &map(:divide, &1, &2))

  def lower(op, args, out, _opts) when op in @arithmetic,
    do: Narrow.compute(args, out, &map(op, &1, &2))

  # The result is one of the operands, so they may as well be rounded first.
  def lower(op, args, {type, _} = out, _opts) when op in @extremes,
    do: map(op, Enum.map(args, &saturate(&1, type)), out)

  def lower(:select, [condition, a, b], {type, _} = out, _opts),
    do: map(:select, [truth(condition), convert(a, type), convert(b, type)], out)

  # Statements broadcast their operands against each other, but Nx's own rewrites can leave a
  # result that is larger than they all are.
  defp map(op, [first | rest] = args, {_, shape} = out) do
    if Enum.any?(args, &(&1.shape == shape)),
      do: new(op, args, out),
      else: new(op, [new(:broadcast, [first], {first.type, shape}) | rest], out)
  end

  # A limit beyond the range of `s32` limits nothing, and must not wrap into it.
  defp saturate(value, type) do
    if type == {:s, 32} and out_of_range?(number(value), type),
      do: constant(if(number(value) > 0, do: :infinity, else: :neg_infinity), spec(value)),
      else: convert(value, type)
  end

  # Both operands are first divided by their size, so that the squares stay in range.
  defp complex_angle(args, {type, shape} = out) do
    real = Nx.Type.to_real(type)
    size = map(:max, for(a <- args, do: new(:abs, [a], {real, a.shape})), {real, shape})
    [y, x] = for a <- args, do: map(:divide, [a, convert(size, type)], out)
    times_i = &map(:multiply, [&1, constant(Complex.new(0, &2), {type, {}})], out)
    squares = for a <- [x, y], do: map(:multiply, [a, a], out)
    radius = new(:sqrt, [map(:add, squares, out)], out)
    direction = map(:divide, [map(:add, [x, times_i.(y, 1)], out), radius], out)
    times_i.(new(:log, [direction], out), -1)
  end

  defp compare(op, a, b, out) do
    case common_type(a, b) do
      nil -> compare_across_signs(op, a, b, out)
      type -> map(op, [convert(a, type), convert(b, type)], out)
    end
  end

  # No type holds both a u64 and a signed integer. A negative number is below every u64, and any
  # other can be compared as one.
  defp compare_across_signs(op, a, b, out) do
    {signed, true_if_negative} =
      if a.type == {:u, 64},
        do: {b, [:not_equal, :greater, :greater_equal]},
        else: {a, [:not_equal, :less, :less_equal]}

    negative = new(:less, [signed, constant(0, {signed.type, {}})], {{:u, 8}, signed.shape})
    answer = constant(if(op in true_if_negative, do: 1, else: 0), {{:u, 8}, {}})
    unsigned = map(op, [convert(a, {:u, 64}), convert(b, {:u, 64})], out)
    new(:select, [negative, answer, unsigned], out)
  end

  defp common_type(%{type: type}, %{type: type}), do: type

  defp common_type(%{type: {left, _}} = a, %{type: {right, _}} = b) when :c in [left, right] do
    single? = &(&1.type == {:c, 64} or fits?(&1, {:f, 32}))
    if single?.(a) and single?.(b), do: {:c, 64}, else: {:c, 128}
  end

  defp common_type(a, b) do
    floats? = Nx.Type.float?(a.type) or Nx.Type.float?(b.type)
    wider = if floats?, do: [f: 32, f: 64], else: [Nx.Type.merge(a.type, b.type)]
    exact = Enum.find([a.type, b.type | wider], &(fits?(a, &1) and fits?(b, &1)))
    exact || if(floats?, do: {:f, 64})
  end
end
