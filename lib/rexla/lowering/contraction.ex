defmodule Rexla.Lowering.Contraction do
  @moduledoc false
  # Ops that combine many elements into each result: reductions, windows, products, convolutions.
  # Operands are widened to the result's type first, so a sum of small integers does not wrap early.

  import Rexla.Value
  alias Rexla.Lowering.{Movement, Narrow}
  alias Rexla.Value

  @arithmetic [:product, :reduce_max, :reduce_min]

  # Each window op's reduction, and the padding that leaves it unchanged. For an integer type an
  # infinity stands for the end of its range.
  @windows %{
    window_sum: {:sum, 0},
    window_product: {:product, 1},
    window_max: {:reduce_max, :neg_infinity},
    window_min: {:reduce_min, :infinity}
  }

  @spec ops() :: [atom()]
  def ops, do: @arithmetic ++ Map.keys(@windows) ++ ~w(sum all any argmax argmin dot conv)a

  @spec lower(atom(), [term()], Value.spec(), keyword()) :: Value.t()
  def lower(:sum, [a, opts], out, _opts),
    do: Narrow.sum([a], out, &reduce(:sum, &1, opts[:axes], &2))

  def lower(op, [a, opts], {type, _} = out, _opts) when op in @arithmetic,
    do: reduce(op, [convert(a, type)], opts[:axes], out)

  def lower(op, [a, opts], out, _opts) when op in [:all, :any],
    do: reduce(op, [a], opts[:axes], out)

  def lower(op, [a, opts], {type, shape}, _opts) when op in [:argmax, :argmin] do
    {axis, kept} =
      case opts[:axis] do
        nil -> {[], {}}
        axis -> searched(a, axis, shape)
      end

    op |> new([a], [tie_break: opts[:tie_break]] ++ axis, {type, kept}) |> reshape(shape)
  end

  def lower(:window_sum, [a, window, opts], out, _opts),
    do: Narrow.sum([a], out, &pool(:window_sum, hd(&1), window, opts, &2))

  def lower(op, [a, window, opts], {type, _} = out, _opts) when is_map_key(@windows, op),
    do: pool(op, convert(a, type), window, opts, out)

  def lower(:dot, [a, left, left_batch, b, right, right_batch], out, opts) do
    attributes = [left: left, right: right, left_batch: left_batch, right_batch: right_batch]
    dot = &new(:dot, &1, attributes ++ precision(opts), &2)

    # A covariance divides a tensor's product with itself. Other products that are divided, such as
    # the scores of attention, would lose their narrow operands and so their speed.
    if a.id != nil and a.id == b.id,
      do: Narrow.sum([a, b], out, dot),
      else: Narrow.compute([a, b], out, dot)
  end

  def lower(:conv, [input, kernel, conv], out, opts),
    do: Narrow.compute([input, kernel], out, &conv(&1, conv, &2, opts))

  @doc "Reduces the first of `args`. The reshape puts back the axes that `keep_axes` asks for."
  @spec reduce(atom(), [Value.t()], [non_neg_integer()] | nil, keyword(), Value.spec()) ::
          Value.t()
  def reduce(op, [a | _] = args, axes, attributes \\ [], {type, shape}) do
    axes = axes || Nx.axes(a.shape)
    kept = extents(a.shape, Nx.axes(a.shape) -- axes)
    op |> new(args, [{:axes, axes} | attributes], {type, kept}) |> reshape(shape)
  end

  defp pool(op, a, window, opts, {type, shape} = out) do
    {reduction, identity} = @windows[op]
    padded = Movement.pad_edges(a, constant(identity, {type, {}}), opts[:padding])
    sizes = Tuple.to_list(window)
    attributes = [sizes: sizes, strides: opts[:strides], dilations: opts[:window_dilations]]

    windows =
      new(:window, [padded], attributes, {type, List.to_tuple(Tuple.to_list(shape) ++ sizes)})

    reduce(reduction, [windows], Enum.drop(Nx.axes(windows.shape), length(sizes)), out)
  end

  defp conv([input, kernel], conv, {type, shape}, opts) do
    input = transpose(input, conv[:input_permutation])
    kernel = transpose(kernel, conv[:kernel_permutation])
    {low, high} = Enum.unzip(conv[:padding])

    attributes = [
      strides: conv[:strides],
      low: low,
      high: high,
      interior: Enum.map(conv[:input_dilation], &(&1 - 1)),
      dilations: conv[:kernel_dilation],
      feature_groups: conv[:feature_group_size],
      batch_groups: conv[:batch_group_size]
    ]

    order = conv[:output_permutation]
    inverse = for {_, axis} <- Enum.sort(Enum.with_index(order)), do: axis

    :conv
    |> new([input, kernel], attributes ++ precision(opts), {type, extents(shape, order)})
    |> transpose(inverse)
  end

  # To keep every axis of a vectorized tensor, Nx flattens them into the last but names the first.
  defp searched(a, axis, shape) do
    fits? = Nx.size(Tuple.delete_at(a.shape, axis)) == Nx.size(shape)
    axis = if fits?, do: axis, else: tuple_size(a.shape) - 1
    {[axis: axis], Tuple.delete_at(a.shape, axis)}
  end

  defp precision(opts), do: Keyword.take(opts, [:precision])
end
