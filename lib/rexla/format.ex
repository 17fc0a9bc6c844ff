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

  @spec rate(float()) :: String.t()
  def rate(rate) when rate == 0, do: "-"
  def rate(rate), do: :erlang.float_to_binary(rate, decimals: if(rate < 1, do: 3, else: 1))

  @doc ~S'A number of things: "1 launch" or "2 launches".'
  @spec plural(integer(), String.t()) :: String.t()
  def plural(count, noun), do: "#{count} #{noun(count, noun)}"

  @spec noun(integer(), String.t()) :: String.t()
  def noun(1, noun), do: noun
  def noun(_count, noun), do: noun <> if(String.ends_with?(noun, ~w(ch s)), do: "es", else: "s")

  @doc ~S'A type and a shape as Nx prints them, such as "f32[2][3]".'
  @spec tensor({Rexla.Buffer.type(), Rexla.Buffer.shape()}) :: String.t()
  def tensor({{kind, bits}, shape}) do
    type = if kind == :f8_e4m3fn, do: "#{kind}", else: "#{kind}#{bits}"
    type <> Enum.map_join(Tuple.to_list(shape), &"[#{&1}]")
  end

  @doc "The first of several tensors, and how many more there are."
  @spec tensors([{Rexla.Buffer.type(), Rexla.Buffer.shape()}]) :: String.t()
  def tensors([]), do: ""
  def tensors([spec]), do: tensor(spec)
  def tensors([spec | more]), do: "#{tensor(spec)} +#{length(more)}"

  @doc "The first two of the layers that a kernel came from, and how many more there are."
  @spec layers([String.t()]) :: String.t()
  def layers([first, second | [_ | _] = more]), do: "#{first}, #{second} +#{length(more)}"
  def layers(names), do: Enum.join(names, ", ")

  @doc "How `inspect` and messages name a device, such as `cuda:1`."
  @spec client(Rexla.Client.t()) :: String.t()
  def client(client), do: "#{client.name}:#{client.device_id}"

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

  @doc "At most `limit` of the lines, and then how many were left out."
  @spec first([String.t()], non_neg_integer() | :infinity) :: [String.t()]
  def first(lines, limit) when limit == :infinity or length(lines) <= limit, do: lines

  def first(lines, limit),
    do: Enum.take(lines, limit) ++ ["... and #{length(lines) - limit} more"]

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
