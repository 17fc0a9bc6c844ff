defmodule Rexla.CustomCall.Comparison do
  @moduledoc false
  # Judges what a checked kernel has left in one buffer. No device takes part.

  alias Rexla.{Buffer, Packing}
  alias Rexla.CustomCall.CheckError

  @typedoc "A buffer's bytes after a run, and the byte that it was filled with before."
  @type run :: {binary(), byte()}
  @type site :: %{entry: String.t(), name: String.t()}

  @doc "Takes off the guards, which must be as they were."
  @spec inside_guards!(run(), pos_integer(), site()) :: run()
  def inside_guards!({bytes, poison}, guard, site) do
    size = byte_size(bytes) - 2 * guard
    <<before::binary-size(^guard), inside::binary-size(^size), behind::binary>> = bytes
    intact = :binary.copy(<<poison>>, guard)

    if before != intact do
      reach = guard - :binary.longest_common_prefix([before, intact])

      fail!(
        site,
        :write_before,
        nil,
        "wrote up to #{reach} bytes before the start of #{site.name}"
      )
    end

    if behind != intact do
      reach = guard - :binary.longest_common_suffix([behind, intact])
      fail!(site, :write_after, nil, "wrote up to #{reach} bytes past the end of #{site.name}")
    end

    {inside, poison}
  end

  @spec values!([run()], Buffer.t(), keyword(), site()) :: :ok
  def values!(runs, %Buffer{type: type, shape: shape} = expected, tolerances, site) do
    {size, places} = {Packing.element_bytes(type), 0..(Tuple.product(shape) - 1)}

    # A right element may equal one poison, but not both.
    with [_ | _] = all <-
           Enum.filter(places, &Enum.all?(runs, fn run -> poison?(run, &1, size) end)),
         do: elements_fail!(site, :unwritten, "never wrote", all, shape, "")

    wanted = expected |> Buffer.to_binary() |> numbers(type)
    close? = closeness(type, wanted, tolerances)

    for {bytes, _poison} <- runs,
        found = bytes |> Packing.from_device(type) |> numbers(type),
        [{a, b, _} | _] = all <- [Enum.reject(Enum.zip([found, wanted, places]), close?)] do
      detail = ": it gives #{inspect(a)}, and the default body #{inspect(b)}"

      elements_fail!(
        site,
        :wrong_value,
        "is wrong in",
        Enum.map(all, &elem(&1, 2)),
        shape,
        detail
      )
    end

    :ok
  end

  defp poison?({bytes, poison}, at, size),
    do: binary_part(bytes, at * size, size) == :binary.copy(<<poison>>, size)

  defp numbers(data, type),
    do: data |> Nx.from_binary(type, backend: Nx.BinaryBackend) |> Nx.to_flat_list()

  defp closeness({kind, _}, _wanted, _tolerances) when kind in [:s, :u],
    do: fn {a, b, _at} -> a == b end

  defp closeness(type, wanted, tolerances) do
    logs =
      for number <- wanted,
          part <- parts(number),
          is_number(part),
          part != 0,
          do: :math.log(abs(part))

    # A few huge elements, as of a mask, barely move a geometric mean.
    typical = if logs == [], do: 0, else: :math.exp(Enum.sum(logs) / length(logs))
    rtol = tolerances[:rtol] || rtol(Nx.Type.to_real(type))
    atol = tolerances[:atol] || rtol * typical

    # Halves, so that no difference overflows.
    close? = fn
      {a, b} when is_number(a) and is_number(b) ->
        abs(a / 2 - b / 2) <= (atol + rtol * abs(b)) / 2

      {a, b} ->
        a == b
    end

    fn {a, b, _at} -> Enum.all?(Enum.zip(parts(a), parts(b)), close?) end
  end

  defp parts(%Complex{re: re, im: im}), do: [re, im]
  defp parts(number), do: [number]

  defp rtol({:f, 64}), do: 1.0e-10
  defp rtol({:f, 32}), do: 1.0e-4
  defp rtol({:f, 16}), do: 4.0e-3
  defp rtol({:bf, 16}), do: 3.0e-2
  defp rtol({_, 8}), do: 0.125

  @spec elements_fail!(site(), atom(), String.t(), [non_neg_integer()], tuple(), String.t()) ::
          no_return()
  defp elements_fail!(site, fault, what, [first | _] = all, shape, detail) do
    {position, 0} =
      List.foldr(Tuple.to_list(shape), {[], first}, fn extent, {position, rest} ->
        {[rem(rest, extent) | position], div(rest, extent)}
      end)

    share = "#{length(all)} of the #{Tuple.product(shape)} elements of #{site.name}"
    place = "first at #{inspect(position, charlists: :as_lists)}"
    fail!(site, fault, position, "#{what} #{share}, #{place}#{detail}")
  end

  @spec fail!(site(), atom(), [non_neg_integer()] | nil, String.t()) :: no_return()
  defp fail!(%{entry: entry}, fault, position, what) do
    message = "the custom call #{entry} #{what}"
    raise CheckError, message: message, entry: entry, fault: fault, position: position
  end
end
