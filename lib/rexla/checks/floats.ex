defmodule Rexla.Checks.Floats do
  @moduledoc false
  # The check `:nan`. An element is at fault if it is NaN and none of its operands is, or if it is
  # infinite and all of them are finite. So a mask of `-Inf` passes, until it meets another infinity.
  #
  # For an elementwise op, a sum or a product, an element's operands are those that it is computed
  # from. For any other op they are the whole tensors.

  alias Nx.Block
  alias Nx.Block.LinAlg
  alias Rexla.Checks.{Flags, Probe}
  alias Rexla.{Lowering, Value}

  # Ops that only move, choose or round their operands are left out, and so is `bitcast`, with which
  # programs make these values on purpose.
  @elementwise ~w(sqrt rsqrt cbrt exp expm1 log log1p sigmoid sin cos tan asin acos atan sinh cosh
                  tanh asinh acosh atanh erf_inv add subtract multiply divide remainder pow atan2 abs
                  as_type)a
  @reductions ~w(sum product)a
  @whole ~w(dot conv window_sum window_product window_scatter_max window_scatter_min indexed_add fft
            ifft triangular_solve reduce window_reduce invert custom_call)a
  @blocks [Block.CumulativeSum, Block.CumulativeProduct, Block.FFT2, Block.IFFT2, Block.RFFT] ++
            [Block.IRFFT, LinAlg.Cholesky, LinAlg.Determinant, LinAlg.Eigh, LinAlg.LU, LinAlg.QR] ++
            [LinAlg.SVD, LinAlg.Solve, Lowering.Block.UnflushedSVD]

  @spec concerns?(atom() | struct()) :: boolean()
  def concerns?(%module{}), do: module in @blocks
  def concerns?(op), do: op in @elementwise or op in @reductions or op in @whole

  @doc "For each result that could be at fault: its flags, the tensors to show, and the fault."
  @spec tests(Probe.site()) :: [{Value.t(), [Value.t()], Rexla.Checks.Report.fault()}]
  def tests(%{op: op, args: args, results: results, kept: kept} = site) do
    operands = for %Value{} = value <- args, do: as_read(value, op)

    for %{shape: shape} = result <- results, can_fail?(op, operands, result) do
      nan = Flags.except(nan(result), excused(operands, &nan/1, site, shape))
      infinite = Flags.except(infinite(result), excused(operands, &not_finite/1, site, shape))
      flags = Flags.only(Flags.either([nan, infinite], shape), kept)

      # A number is not worth a tensor, and its type may not hold it.
      quoted = if op in @elementwise, do: operands, else: []
      shown = Enum.reject(quoted, &Value.number/1)
      {flags, [result | shown], {:nan, Enum.map(quoted, &Value.number/1)}}
    end
  end

  # A mean takes its sum from before it was rounded.
  defp as_read(value, :divide), do: value.unrounded || value
  defp as_read(value, _op), do: value

  defp can_fail?(:as_type, [%{type: from} = a], %{type: type}) do
    is_exact = Value.fits?(a, type) or (Nx.Type.integer?(from) and Value.range(type) == nil)
    Nx.Type.float?(type) and not is_exact
  end

  defp can_fail?(:abs, [a], _result), do: Nx.Type.complex?(a.type)
  defp can_fail?(_op, _operands, result), do: Nx.Type.float?(result.type)

  defp may_fail?(operand), do: Nx.Type.float?(operand.type) and Value.number(operand) == nil

  # The elements of the result that have an operand for which `test` holds.
  defp excused(operands, test, site, shape) do
    each = for operand <- operands, may_fail?(operand), do: reach(test.(operand), site, shape)
    Flags.either(each, shape)
  end

  defp reach(flags, %{op: op}, _shape) when op in @elementwise, do: flags

  defp reach(flags, %{op: op, args: [_, opts]}, shape) when op in @reductions,
    do: Flags.any(flags, opts[:axes], shape)

  defp reach(flags, _site, _shape), do: Flags.any(flags, Nx.axes(flags.shape), {})

  defp nan(value), do: Flags.test(:is_nan, [value], value.shape)
  defp infinite(value), do: Flags.test(:is_infinity, [value], value.shape)
  defp not_finite(value), do: Flags.either([nan(value), infinite(value)], value.shape)
end
