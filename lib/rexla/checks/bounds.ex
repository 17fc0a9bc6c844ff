defmodule Rexla.Checks.Bounds do
  @moduledoc false
  # The check `:bounds`: an index that would be clamped, or an update that would be dropped.

  alias Nx.Block.{Take, TakeAlongAxis}
  alias Rexla.Checks.{Flags, Probe}
  alias Rexla.Lowering.Movement
  alias Rexla.Value

  @u64 {:u, 64}

  @spec concerns?(atom() | struct()) :: boolean()
  def concerns?(%module{}), do: module in [Take, TakeAlongAxis]
  def concerns?(op), do: op in ~w(gather indexed_add indexed_put slice put_slice)a

  @doc "For the indices, or for each start that could be wrong: the flags, itself, and the fault."
  @spec tests(Probe.site()) :: [{Value.t(), [Value.t()], Rexla.Checks.Report.fault()}]
  def tests(%{op: %TakeAlongAxis{axis: axis}, args: [a, indices], kept: kept}),
    do: [indices(a, indices, [axis], kept)]

  def tests(%{op: %Take{axis: axis}, args: [a, %{shape: shape} = indices], kept: kept}),
    do: [indices(a, indices, [axis], along(kept, axis, shape, shape))]

  def tests(%{op: :gather, args: [a, %{shape: shape} = indices, opts], kept: kept}) do
    points = Tuple.delete_at(shape, tuple_size(shape) - 1)
    kept = along(kept, 0, points, Tuple.insert_at(points, tuple_size(points), 1))
    [indices(a, indices, opts[:axes], kept)]
  end

  def tests(%{op: op, args: [a, indices, _updates, opts]})
      when op in [:indexed_add, :indexed_put],
      do: [indices(a, indices, opts[:axes], nil)]

  # Axon's recurrent layers read step `t` of a default mask that has one step, and count on the clamp.
  def tests(%{op: :slice, args: [a, starts, lengths, _strides], kept: kept}) do
    starts = Enum.with_index(starts, &if(&2 > 0 and elem(a.shape, &2) == 1, do: 0, else: &1))
    starts(a, starts, lengths, along(kept, 0, {}, {}))
  end

  def tests(%{op: :put_slice, args: [a, starts, update]}),
    do: starts(a, starts, Tuple.to_list(update.shape), nil)

  # With several axes, the last axis of the indices has a position along each.
  defp indices(a, indices, axes, kept) do
    extents = Enum.map(axes, &elem(a.shape, &1))

    limits =
      case extents do
        [extent] -> Value.constant(extent, {@u64, {}})
        _ -> Value.new(:const, [], [value: extents], {@u64, {length(extents)}})
      end

    test(indices, limits, kept, {:index, Enum.zip(axes, extents)})
  end

  defp starts(a, starts, lengths, kept) do
    for {{start, length}, axis} <- Enum.with_index(Enum.zip(starts, lengths)),
        extent = elem(a.shape, axis),
        start = if(is_integer(start), do: Value.constant(start, {{:s, 32}, {}}), else: start),
        Value.integer(start) not in 0..(extent - length)//1 do
      limit = Value.constant(extent - length + 1, {@u64, {}})
      test(start, limit, kept, {:start, axis, length, extent})
    end
  end

  # As a `u64`, a negative index is past every limit.
  defp test(indices, limits, kept, fault) do
    indices = Movement.index(indices)
    flags = Flags.test(:greater_equal, [Value.convert(indices, @u64), limits], indices.shape)
    {Flags.only(flags, kept), [indices], fault}
  end

  # An index is used if any element that it picks is. Its axes are those of the result from `first`.
  defp along(nil, _first, _points, _shape), do: nil

  defp along(kept, first, points, shape),
    do: Flags.any(kept, Nx.axes(kept.shape) -- Enum.map(Nx.axes(points), &(&1 + first)), shape)
end
