defmodule Rexla.Format do
  @moduledoc false
  # Quantities and tables as text for people. A scaled number has three digits, or four from 1000 up.

  @spec bytes(number()) :: String.t()
  def bytes(bytes), do: scaled(bytes, 1024, ~w(B KiB MiB GiB TiB PiB))

  @doc ~S'A count with a decimal prefix, such as "2.10 G", before `unit`.'
  @spec count(number(), String.t()) :: String.t()
  def count(count, unit \\ "") do
    units = for prefix <- ["", "k", "M", "G", "T", "P"], do: prefix <> unit
    count |> scaled(1000, units) |> String.trim_trailing()
  end

  @spec duration(number()) :: String.t()
  def duration(microseconds), do: scaled(microseconds, 1000, ~w(µs ms s))

  @doc ~S'A number of things: "1 launch" or "2 launches".'
  @spec plural(integer(), String.t()) :: String.t()
  def plural(1, noun), do: "1 #{noun}"
  def plural(count, noun), do: "#{count} #{noun}#{if noun =~ ~r/(ch|s)$/, do: "es", else: "s"}"

  @doc ~S'A type and a shape as Nx prints them, such as "f32[2][3]".'
  @spec tensor({Rexla.Buffer.type(), Rexla.Buffer.shape()}) :: String.t()
  def tensor({{kind, bits}, shape}) do
    type = if kind == :f8_e4m3fn, do: "#{kind}", else: "#{kind}#{bits}"
    type <> Enum.map_join(Tuple.to_list(shape), &"[#{&1}]")
  end

  @doc "Rows of cells as lines, with a column for each of `alignments`."
  @spec table([[String.Chars.t()]], [:left | :right]) :: [String.t()]
  def table(rows, alignments) do
    rows = for row <- rows, do: Enum.map(row, &to_string/1)

    widths =
      Enum.zip_with(rows, fn column -> column |> Enum.map(&String.length/1) |> Enum.max() end)

    for row <- rows do
      [row, widths, alignments]
      |> Enum.zip_with(fn
        [cell, width, :left] -> String.pad_trailing(cell, width)
        [cell, width, :right] -> String.pad_leading(cell, width)
      end)
      |> Enum.join("  ")
      |> String.trim_trailing()
    end
  end

  @doc "What `inspect` shows for a struct whose text has many lines."
  @spec inspected(module(), String.t()) :: Inspect.Algebra.t()
  def inspected(module, text) do
    import Inspect.Algebra
    lines = for text <- String.split(text, "\n"), do: concat(line(), string(text))
    force_unfit(concat(["##{inspect(module)}<", nest(concat(lines), 2), line(), ">"]))
  end

  defp scaled(value, base, [_ | [_ | _] = larger]) when value >= base - 0.5,
    do: scaled(value / base, base, larger)

  defp scaled(value, _base, [unit | _]) when is_integer(value), do: "#{value} #{unit}"

  defp scaled(value, _base, [unit | _]) do
    decimals = Enum.count([9.995, 99.95], &(value < &1))
    "#{:erlang.float_to_binary(value, decimals: decimals)} #{unit}"
  end
end
