defmodule Rexla.Checks.Report do
  @moduledoc false
  # What is known of a probe before it runs, and the error that it becomes when it fails.

  alias Rexla.{Backend, Buffer, CheckError, Format, Layers}

  @enforce_keys [:op, :operands, :shape, :fault]
  defstruct @enforce_keys ++ [:layer]

  @typedoc """
  `:nan` has the operands to quote: a number, or `nil` for the next tensor that is shown. `:index` has
  the axes that are indexed, with their extents.
  """
  @type fault ::
          {:nan, [number() | nil]}
          | {:index, [{non_neg_integer(), pos_integer()}]}
          | {:start, axis :: non_neg_integer(), length :: pos_integer(), extent :: pos_integer()}

  @type t :: %__MODULE__{
          op: atom(),
          operands: [Rexla.Executable.spec()],
          shape: tuple(),
          fault: fault(),
          layer: Layers.layer() | nil
        }

  @doc "The number in a probe's position."
  @spec position(Buffer.t()) :: non_neg_integer()
  def position(buffer), do: buffer |> Buffer.to_binary() |> :binary.decode_unsigned(:little)

  @spec raise!(t(), non_neg_integer(), [Buffer.t()]) :: no_return()
  def raise!(%{fault: fault, op: op, layer: layer} = report, flat, shown) do
    position = unravel(flat, report.shape)
    [value | others] = Enum.map(shown, &element(&1, position))
    {what, position, where} = explain(fault, value, others, position, hd(shown))
    operands = Enum.map_join(report.operands, ", ", &Format.tensor/1)
    lines = ["#{op} #{what}", "operands: #{operands}", "position: #{text(position)} of #{where}"]

    raise CheckError,
      message: Enum.join(lines ++ layer_line(layer), "\n  "),
      check: if(elem(fault, 0) == :nan, do: :nan, else: :bounds),
      op: op,
      operands: report.operands,
      layer: layer[:name],
      position: position,
      value: value
  end

  defp explain({:nan, quoted}, value, shown, position, result) do
    {values, []} =
      Enum.map_reduce(quoted, shown, &if(&1, do: {&1, &2}, else: {hd(&2), tl(&2)}))

    from = if values == [], do: "", else: " from " <> Enum.map_join(values, " and ", &text/1)

    {"made #{text(value)}#{from}", position,
     "the result, #{Format.tensor({result.type, result.shape})}"}
  end

  defp explain({:index, axes}, index, [], position, _indices) do
    {axis, extent} = if match?([_], axes), do: hd(axes), else: Enum.at(axes, List.last(position))

    {"used the index #{index} along axis #{axis}, whose range is 0..#{extent - 1}", position,
     "the indices"}
  end

  defp explain({:start, axis, length, extent}, start, [], _position, _start) do
    {"used the start #{start} along axis #{axis}, whose range is 0..#{extent - length} " <>
       "for #{length} of #{Format.plural(extent, "element")}", [axis], "the starts"}
  end

  defp layer_line(nil), do: []
  defp layer_line(%{name: name, after: nil}), do: ["layer: #{name}"]
  defp layer_line(%{name: name, after: before}), do: ["layer: #{name}, after #{before}"]

  defp unravel(flat, shape) do
    {0, position} =
      List.foldr(Tuple.to_list(shape), {flat, []}, fn extent, {rest, position} ->
        {div(rest, extent), [rem(rest, extent) | position]}
      end)

    position
  end

  # The tensor may be one that was broadcast to the shape that `position` is in.
  defp element(%Buffer{type: type, shape: shape} = buffer, position) do
    tensor = Backend.wrap(Nx.template(shape, type), buffer)
    extents = Tuple.to_list(shape)
    starts = position |> Enum.take(-length(extents)) |> Enum.zip_with(extents, &min(&1, &2 - 1))
    tensor |> Nx.slice(starts, Enum.map(starts, fn _ -> 1 end)) |> Nx.to_flat_list() |> hd()
  end

  defp text(:nan), do: "NaN"
  defp text(:infinity), do: "Inf"
  defp text(:neg_infinity), do: "-Inf"
  defp text(list) when is_list(list), do: "[#{Enum.join(list, ", ")}]"
  defp text(number), do: to_string(number)
end
