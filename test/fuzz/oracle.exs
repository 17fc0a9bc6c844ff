defmodule Rexla.Fuzz.Oracle do
  @moduledoc false
  # What one op must give on given operands, according to `Nx.BinaryBackend`.
  #
  # Operands are rounded to the result's type, as Rexla does, and then widened, so the reference
  # works in f64 and never narrows. Where Rexla's rules replace its answer, they are stated here.
  # Where it has no answer, or the answer depends on the order of a sum, any result passes.

  alias Rexla.Fuzz.{Numbers, Ops, Scalar}

  @typedoc "A number and how far each of its parts may be off."
  @type expectation :: {Numbers.element(), number()} | :any

  @uncast ~w(equal not_equal less less_equal greater greater_equal logical_and logical_or
             logical_xor logical_not is_nan is_infinity abs real imag all any argmax argmin argsort)a
  @on_bits ~w(bitcast population_count count_leading_zeros)a
  @indexed ~w(slice put_slice take take_along_axis gather indexed_add indexed_put)a
  @sums ~w(sum cumulative_sum window_sum dot conv indexed_add)a
  @products ~w(product cumulative_product window_product)a
  @ordering ~w(min max cumulative_min cumulative_max reduce window_reduce)a
  @window_scatters [:window_scatter_max, :window_scatter_min]
  @widening ~w(add subtract multiply divide remainder pow atan2 dot conv indexed_add
               triangular_solve)a ++ @window_scatters
  @mixing [:fft, :ifft, :solve, :triangular_solve | @window_scatters]

  @doc "Whether the result has the same bits however it is compiled."
  @spec certain?(atom(), Nx.Type.t()) :: boolean()
  def certain?(op, type), do: Nx.Type.integer?(type) or op not in (@sums ++ @products ++ @mixing)

  @doc "Whether there is a right answer. Nx lets some ops through that would order complex numbers."
  @spec judges?(atom(), Nx.Type.t()) :: boolean()
  def judges?(op, type), do: not (op in @ordering and Nx.Type.complex?(type))

  @doc "An expectation for each element of `out`. The tensors are on `Nx.BinaryBackend`."
  @spec expect(atom(), [term()], Rexla.Value.tensor()) :: [expectation()]
  def expect(op, args, out) do
    Nx.with_default_backend(Nx.BinaryBackend, fn ->
      args = args |> Enum.with_index(&operand(op, &2, &1, out.type)) |> adjust(op)

      if Ops.elementwise?(op),
        do: elementwise(op, args, out),
        else: whole(op, args, out) || List.duplicate(:any, Nx.flat_size(out))
    end)
  end

  @spec meets?(Numbers.element(), expectation()) :: boolean()
  def meets?(_found, :any), do: true

  def meets?(found, {expected, slack}) do
    Enum.all?(Enum.zip(Numbers.parts(found), Numbers.parts(expected)), fn {a, b} ->
      a == b or (is_float(a) and is_float(b) and abs(a / 2 - b / 2) <= slack / 2 and slack > 0)
    end)
  end

  ## Operands

  defp operand(op, _position, arg, _type) when op in @on_bits, do: arg

  defp operand(op, position, arg, type) when is_list(arg),
    do: Enum.map(arg, &if(is_struct(&1), do: operand(op, position, &1, type), else: &1))

  defp operand(op, position, arg, type) when is_number(arg),
    do: operand(op, position, Nx.tensor(arg, type: Nx.Type.infer(arg)), type)

  defp operand(op, position, %Nx.Tensor{} = tensor, type) do
    own? =
      op in @uncast or (op in @indexed and position == 1) or
        (position == 0 and op in [:select | @window_scatters])

    type = if own?, do: tensor.type, else: type
    convert = if op in @widening, do: &Numbers.operand/2, else: &Numbers.convert/2
    elements = for element <- Numbers.elements(tensor), do: convert.(element, type)
    Numbers.tensor(elements, wide(type), tensor)
  end

  defp operand(_op, _position, arg, _type), do: arg

  defp wide({:c, _}), do: {:c, 128}
  defp wide({kind, bits}) when kind in [:s, :u], do: {kind, max(bits, 8)}
  defp wide(_float), do: {:f, 64}

  defp adjust([a, indices, opts], op) when op in [:take, :take_along_axis, :gather] do
    last = for axis <- opts[:axes] || [opts[:axis]], do: Nx.axis_size(a, axis) - 1
    last = Nx.tensor(if op == :gather, do: last, else: hd(last))
    [a, indices |> Nx.as_type(:s64) |> Nx.max(0) |> Nx.min(last), opts]
  end

  # The reference takes a complex 0 for true.
  defp adjust([%{type: {:c, _}} = a | rest], op) when op in [:all, :any, :select],
    do: [Nx.not_equal(a, 0) | rest]

  defp adjust(args, _op), do: args

  ## Elementwise ops, an element at a time, since the reference raises on some

  defp elementwise(:as_type, [a, _type], _out), do: Enum.map(Nx.to_flat_list(a), &{&1, 0})

  defp elementwise(op, args, out) do
    zeros = Nx.multiply(Nx.iota(out.shape, vectorized_axes: out.vectorized_axes), 0)
    types = Enum.map(args, & &1.type)
    Enum.zip_with(Enum.map(args, &spread(&1, zeros)), &Scalar.expect(op, &1, types, out.type))
  end

  # The element of `tensor` that meets each of the `zeros`.
  defp spread(tensor, zeros) do
    elements = List.to_tuple(Nx.to_flat_list(tensor))
    positions = Nx.vectorize(Nx.iota(Nx.devectorize(tensor).shape), tensor.vectorized_axes)
    for at <- Nx.to_flat_list(Nx.add(zeros, positions)), do: elem(elements, at)
  end

  ## Other ops

  defp whole(op, args, %{type: type}) do
    results = Numbers.elements(reference(op, args))

    cond do
      op in [:window_max, :window_min] -> Enum.map(results, &{saturate(&1, type), 0})
      certain?(op, type) -> Enum.map(results, &{Numbers.convert(&1, type), 0})
      true -> Enum.zip_with(results, sizes(op, args, type), &accumulated(&1, &2, type))
    end
  rescue
    _ -> nil
  end

  # A window of nothing but padding gives the end of the widened type's range.
  defp saturate(number, type) when is_integer(number) do
    {low, high} = Numbers.range(type)
    number |> max(low) |> min(high)
  end

  defp saturate(number, type), do: Numbers.convert(number, type)

  # The reference compares a window's elements in 32 bits, and lets padding win but no NaN. So it is
  # given their ranks, already padded with a lower one.
  defp reference(op, [a, source, initial, window, opts]) when op in @window_scatters do
    padding =
      case opts[:padding] do
        edges when is_list(edges) -> edges
        mode -> elem(Nx.Shape.pool(a.shape, window, strides(a, opts), mode, strides(a, [])), 1)
      end

    padded = Nx.pad(ranks(op, a), -1, for({low, high} <- padding, do: {low, high, 0}))
    totals = Nx.window_scatter_max(padded, source, initial, window, strides: strides(a, opts))
    Nx.pad(totals, initial, for({low, high} <- padding, do: {-low, -high, 0}))
  end

  # In the reference the last NaN wins, whatever `:tie_break` says.
  defp reference(op, [a, opts]) when op in [:argmax, :argmin] do
    {nans, opts} = {Nx.is_nan(a), Keyword.delete(opts, :keep_axis)}
    any = Nx.any(nans, axes: opts[:axis] && [opts[:axis]])
    Nx.select(any, Nx.argmax(nans, opts), apply(Nx, op, [a, opts]))
  end

  # The next two are asked in another way, since the reference misplaces their elements.
  defp reference(op, [a, opts]) when op in [:fft, :ifft] do
    {axis, last} = {opts[:axis], Nx.rank(a) - 1}
    swap = Nx.axes(a) |> List.replace_at(axis, last) |> List.replace_at(last, axis)
    opts = Keyword.merge(opts, axis: last, eps: 0)
    Nx.transpose(apply(Nx, op, [Nx.transpose(a, axes: swap), opts]), axes: swap)
  end

  defp reference(op, [a, indices, updates, opts]) when op in [:indexed_add, :indexed_put] do
    [a, updates] = Nx.broadcast_vectors([a, updates])
    offset = length(a.vectorized_axes)
    [a, updates] = Enum.map([a, updates], &Nx.devectorize(&1, keep_names: false))
    updates = Nx.transpose(updates, axes: [offset | List.delete(Nx.axes(updates), offset)])
    apply(Nx, op, [a, indices, updates, [axes: Enum.map(opts[:axes], &(&1 + offset))]])
  end

  defp reference(op, args), do: apply(Ops.module(op), op, args)

  defp strides(a, opts) do
    with stride when is_integer(stride) <- opts[:strides] || 1,
         do: List.duplicate(stride, Nx.rank(a))
  end

  # For each element, how many it beats.
  defp ranks(op, a) do
    sign = if op == :window_scatter_max, do: 1, else: -1
    special = %{nan: {2, 0}, infinity: {sign, 0}, neg_infinity: {-sign, 0}}
    keys = for element <- Nx.to_flat_list(a), do: special[element] || {0, sign * element}
    Numbers.tensor(for(key <- keys, do: Enum.count(keys, &(&1 < key))), {:s, 32}, a)
  end

  # For each result, a size that no partial result exceeds, and how many of its ULPs may be lost.
  defp sizes(op, args, _type) when op in @sums do
    args = for arg <- args, do: if(float?(arg), do: Nx.abs(arg), else: arg)
    for size <- Nx.to_flat_list(reference(op, args)), do: {size, 8}
  end

  # The product of the factors' distances from 1 says whether any order overflows or underflows.
  defp sizes(op, [a | rest], type) when op in @products do
    factors = Nx.abs(a)
    distances = Nx.select(factors, Nx.max(factors, Nx.divide(1, factors)), 1)

    [sizes, reaches] =
      for b <- [factors, distances], do: Nx.to_flat_list(reference(op, [b | rest]))

    limit = elem(Numbers.range(accumulator(type)), 1) / 4
    Enum.zip_with(sizes, reaches, &{if(&2 < limit, do: &1), 2 * Nx.size(a)})
  end

  # The error of the reference's transform grows with its length, which shows in c128.
  defp sizes(op, [a | rest], type) do
    terms = if op in [:fft, :ifft], do: [a], else: Enum.filter(rest, &float?/1)
    total = terms |> Enum.flat_map(&Nx.to_flat_list/1) |> Enum.sum_by(&Complex.abs/1)
    Stream.cycle([{total, if(type == {:c, 128}, do: 8 * Nx.size(a), else: 8)}])
  end

  defp accumulated(result, {size, ulps}, type) do
    if is_float(size) and size < elem(Numbers.range(type), 1) / 2 do
      last_rounding = Numbers.ulp(Numbers.size(result), type)
      {result, ulps * Numbers.ulp(size, accumulator(type)) + last_rounding}
    else
      :any
    end
  end

  defp accumulator({_, bits} = type), do: if(bits < 32, do: {:f, 32}, else: type)
  defp float?(arg), do: is_struct(arg, Nx.Tensor) and Nx.Type.float?(arg.type)
end
