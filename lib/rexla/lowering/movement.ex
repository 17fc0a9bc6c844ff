defmodule Rexla.Lowering.Movement do
  @moduledoc false
  # Ops that make or move elements and compute nothing. Positions out of range clamp.

  import Rexla.Value
  alias Rexla.Value

  @spec ops() :: [atom()]
  def ops do
    ~w(iota eye reshape squeeze transpose broadcast reverse pad concatenate stack slice put_slice
       gather)a
  end

  @spec lower(atom(), [term()], Value.spec(), keyword()) :: Value.t()
  def lower(op, args, out, _opts), do: move(op, args, out)

  @doc "Pads with `{low, high}` for each axis, as a window op does."
  @spec pad_edges(Value.t(), Value.t(), [{integer(), integer()}]) :: Value.t()
  def pad_edges(a, filler, edges),
    do: pad(a, filler, for({low, high} <- edges, do: {low, high, 0}))

  @doc "Positions that never wrap. A constant beyond `s64` is out of range for any tensor, and stays so."
  @spec index(Value.t()) :: Value.t()
  def index(value) do
    if value.type == {:s, 32} and out_of_range?(number(value), value.type),
      do: constant(value |> number() |> max(-1) |> min(2 ** 63 - 1), {{:s, 64}, value.shape}),
      else: value
  end

  defp pad(a, filler, config) do
    if Enum.all?(config, &(&1 == {0, 0, 0})) do
      a
    else
      {low, high, interior} = :lists.unzip3(config)
      attributes = [low: low, high: high, interior: interior]
      shape = a.shape |> Tuple.to_list() |> Enum.zip_with(config, &padded/2) |> List.to_tuple()
      new(:pad, [a, filler], attributes, {a.type, shape})
    end
  end

  defp move(:iota, [nil], out), do: new(:iota, [], out)
  defp move(:iota, [axis], out), do: new(:iota, [], [axis: axis], out)
  defp move(:eye, [], out), do: new(:eye, [], out)
  defp move(op, [a | _], {_, shape}) when op in [:reshape, :squeeze], do: reshape(a, shape)
  defp move(:transpose, [a, axes], _out), do: transpose(a, axes)
  defp move(:reverse, [a, axes], out), do: new(:reverse, [a], [axes: axes], out)

  defp move(:gather, [a, at, opts], out),
    do: new(:gather, [a, index(at)], [axes: opts[:axes]], out)

  # When Nx merges two broadcasts that each add leading axes, it keeps the axes of the first. Where
  # those cannot be right, the last axes are meant, which is the statement's default. To a
  # vectorized tensor it adds axes of extent 1, whose places may repeat those of the others.
  defp move(:broadcast, [a, shape, axes], out) do
    long = a.shape |> Tuple.to_list() |> Enum.zip(axes) |> Enum.reject(&match?({1, _}, &1))
    {sizes, places} = Enum.unzip(long)

    cond do
      extents(shape, places) != List.to_tuple(sizes) -> new(:broadcast, [a], out)
      axes == Enum.sort(Enum.uniq(axes)) -> new(:broadcast, [a], [axes: axes], out)
      true -> new(:broadcast, [reshape(a, List.to_tuple(sizes))], [axes: places], out)
    end
  end

  defp move(:pad, [a, filler, config], {type, _}),
    do: pad(convert(a, type), convert(filler, type), config)

  defp move(:concatenate, [parts, axis], {type, _} = out),
    do: new(:concatenate, Enum.map(parts, &convert(&1, type)), [axis: axis], out)

  defp move(:stack, [parts, axis], {_, shape} = out),
    do: move(:concatenate, [Enum.map(parts, &reshape(&1, put_elem(shape, axis, 1))), axis], out)

  defp move(:put_slice, [a, starts, update], {type, _} = out) do
    new(
      :update_slice,
      [convert(a, type), convert(update, type) | Enum.map(starts, &start/1)],
      out
    )
  end

  defp move(:slice, [a, starts, lengths, strides], {type, _} = out) do
    starts = Enum.map(starts, &start/1)

    if Enum.all?(starts, &integer/1) do
      starts =
        Enum.zip_with([starts, lengths, Tuple.to_list(a.shape)], fn [start, length, extent] ->
          start |> integer() |> min(extent - length) |> max(0)
        end)

      new(:slice, [a], [starts: starts, strides: strides], out)
    else
      part = new(:dynamic_slice, [a | starts], {type, List.to_tuple(lengths)})
      if spec(part) == out, do: part, else: new(:slice, [part], [strides: strides], out)
    end
  end

  defp padded(extent, {low, high, interior}), do: low + extent + (extent - 1) * interior + high

  defp start(%Value{} = value), do: index(value)
  defp start(integer), do: index(constant(integer, {{:s, 32}, {}}))
end
