defmodule Bench.Extents do
  @moduledoc """
  Draws a row's sizes from a seed, near its nominal ones, so that no kernel can be tuned for a row.

  Each extent stays within a quarter of its own, and keeps its alignment or stays odd. The row's work
  and the bytes of its inputs stay within a quarter too. A row's draw does not depend on other rows.
  """

  alias Bench.{Row, Shapes}

  @type sizes :: [pos_integer()]

  @convolutions [:conv, :conv_gradients, :conv_channels_first]

  @doc "An entry of a table for `Bench.Shapes.rows/3`, with drawn sizes."
  @spec draw(Shapes.entry(), integer()) :: Shapes.entry()
  def draw({workload, sizes, fields} = entry, seed) do
    choices = Enum.with_index(sizes, &choices(workload, &2, &1))
    row = &hd(Shapes.rows([{workload, &1, fields}], false, []))
    {workload, pick(choices, sizes, &costs(row.(&1)), generator(seed, entry)), fields}
  end

  @doc "Drawn sizes for a row that is in no table. `work` gives the work of any sizes."
  @spec draw(sizes(), integer(), (sizes() -> number())) :: sizes()
  def draw(sizes, seed, work),
    do: pick(Enum.map(sizes, &alike/1), sizes, &[work.(&1)], generator(seed, sizes))

  defp generator(seed, key), do: :rand.seed_s(:exsss, {seed, :erlang.phash2(key), 0})

  # Rejection sampling. It ends, since the nominal sizes are among the choices.
  defp pick(choices, nominal, costs, generator) do
    {sizes, generator} =
      Enum.map_reduce(choices, generator, fn extents, generator ->
        {place, generator} = :rand.uniform_s(Enum.count(extents), generator)
        {Enum.at(extents, place - 1), generator}
      end)

    if costs.(sizes) |> Enum.zip_with(costs.(nominal), &near?/2) |> Enum.all?(),
      do: sizes,
      else: pick(choices, nominal, costs, generator)
  end

  defp costs(%Row{work: {_unit, amount}} = row), do: [amount, Row.bytes(row.inputs)]
  defp costs(row), do: [Row.bytes(row.inputs)]

  defp near?(drawn, nominal), do: 4 * abs(drawn - nominal) <= nominal

  # A window is part of what a row is, and so is the width of a loop's state.
  defp choices(workload, 2, window) when workload in @convolutions, do: [window]
  defp choices(:loop, 1, width), do: [width]

  # The factors of its length choose an FFT's algorithm.
  defp choices(:fft, 1, length),
    do: Enum.filter(around(length, 1), &(factors(&1) == factors(length)))

  defp choices(_workload, _place, extent), do: alike(extent)

  # The step is the extent's power of two, or a smaller one where that would leave no choice. One
  # that is barely even must not become aligned.
  defp alike(extent) when rem(extent, 4) == 2, do: around(extent, 4)

  defp alike(extent) do
    step = Enum.find([64, 32, 16, 8, 4], 2, &(rem(extent, &1) == 0 and 4 * &1 <= extent))
    around(extent, step)
  end

  defp around(extent, step) do
    reach = step * div(extent, 4 * step)
    (extent - reach)..(extent + reach)//step
  end

  defp factors(n) do
    cond do
      without(n, [2]) == 1 -> :power_of_two
      without(n, [2, 3, 5]) == 1 -> :smooth
      Enum.all?(2..floor(:math.sqrt(n))//1, &(rem(n, &1) != 0)) -> :prime
      true -> :other
    end
  end

  defp without(n, primes) do
    case Enum.find(primes, &(rem(n, &1) == 0)) do
      nil -> n
      prime -> without(div(n, prime), primes)
    end
  end
end
