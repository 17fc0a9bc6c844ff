defmodule Bench.Target do
  @moduledoc """
  A line of a suite's closing table, and the figures that such lines are made of.

  `:each` gives a figure for one result, or `nil` if a side that it needs is absent, and `:combine`
  makes one of those of a group, or of a list of groups. Only a figure that covers them gets a verdict.
  """

  alias Bench.{Measure, Side}

  defstruct [:label, :group, :bound, :unit, :each, combine: &Enum.min/1]

  @type t :: %__MODULE__{}
  @type results :: [Measure.result()]
  @type bound :: {:at_least | :at_most | :below, number()}

  @spec new(String.t(), atom() | [atom()], bound(), String.t(), keyword()) :: t()
  def new(label, group, bound, unit, fields),
    do: struct!(%__MODULE__{label: label, group: group, bound: bound, unit: unit}, fields)

  @doc "The figure, if there is one, and the verdict."
  @spec judge(t(), [Bench.Row.t()], results()) :: {number() | nil, String.t()}
  def judge(target, rows, results) do
    groups = List.wrap(target.group)
    wanted = Enum.count(rows, &(&1.group in groups))
    ran = Enum.filter(results, &(&1.row.group in groups))
    figures = for %{faults: []} = result <- ran, x = target.each.(result, results), do: x
    figure = if figures != [], do: target.combine.(figures)

    cond do
      Enum.any?(ran, &(&1.faults != [])) -> {figure, "a row failed"}
      figure == nil -> {nil, "not measured"}
      length(figures) < wanted -> {figure, "only #{length(figures)} of #{wanted} rows"}
      met?(target.bound, figure) -> {figure, "met"}
      true -> {figure, "NOT MET"}
    end
  end

  @doc "A side's seconds for a `:warm` call or the `:first`."
  @spec seconds(Measure.result() | nil, atom(), :warm | :first) :: float() | nil
  def seconds(result, side, which \\ :warm), do: result[:figures][side][which]

  @doc "How many times as fast Rexla is as the fastest of `peers`."
  @spec speedup(Measure.result(), [atom()], :warm | :first) :: float() | nil
  def speedup(result, peers \\ Side.peers(), which \\ :warm) do
    best = peers |> Enum.map(&seconds(result, &1, which)) |> Enum.filter(& &1)
    if best != [], do: ratio(Enum.min(best), seconds(result, :rexla, which))
  end

  @doc "The same for warm calls, but `nil` unless every one of `peers` was measured."
  @spec speedup_over_all(Measure.result(), [atom()]) :: float() | nil
  def speedup_over_all(result, peers),
    do: if(Enum.all?(peers, &seconds(result, &1)), do: speedup(result, peers))

  @doc "The bytes that a side's call holds at its peak, beyond its arguments."
  @spec peak(Measure.result(), atom()) :: integer() | nil
  def peak(result, side), do: result.figures[side][:peak]

  @doc "Bytes, operations or tokens a second."
  @spec rate(Measure.result(), atom()) :: float() | nil
  def rate(result, side \\ :rexla)
  def rate(%{row: %{work: {_, amount}}} = result, side), do: ratio(amount, seconds(result, side))
  def rate(_result, _side), do: nil

  @doc "The best rate of any side."
  @spec best_rate(Measure.result()) :: float() | nil
  def best_rate(result),
    do: result.figures |> Map.keys() |> Enum.map(&rate(result, &1)) |> Enum.max(fn -> nil end)

  @doc "Rexla's rate as a percentage of the probe's. A vector holds half as many `f64` as `f32`."
  @spec percent_of_peak(Measure.result(), results()) :: float() | nil
  def percent_of_peak(%{row: %{work: {unit, _}} = row} = result, results) do
    probe = Enum.find(results, &match?(%{row: %{group: :probe, work: {^unit, _}}}, &1))
    share = if unit == :flops and row.type == :f64, do: 200, else: 100
    result |> rate() |> ratio(probe && best_rate(probe)) |> times(share)
  end

  def percent_of_peak(_result, _results), do: nil

  @spec ratio(number() | nil, number() | nil) :: float() | nil
  def ratio(a, b), do: a && b && a / b

  @spec times(number() | nil, number()) :: number() | nil
  def times(a, factor), do: a && a * factor

  @spec geometric_mean([number()]) :: float()
  def geometric_mean(figures), do: :math.exp(Enum.sum_by(figures, &:math.log/1) / length(figures))

  @doc "The geometric mean of ratios, each capped at 3 so that a few large wins hide no losses."
  @spec capped_mean([number()]) :: float()
  def capped_mean(ratios), do: ratios |> Enum.map(&min(&1, 3)) |> geometric_mean()

  defp met?({:at_least, bound}, figure), do: figure >= bound
  defp met?({:below, bound}, figure), do: figure < bound
  defp met?({:at_most, bound}, figure), do: figure <= bound
end
