defmodule Bench.Measure do
  @moduledoc """
  Runs one row. Only one side works at a time, and it replies once its threads are idle. The sides
  take turns in an order that rotates, so that drift in the machine's speed falls on all alike.
  """

  alias Bench.{Agreement, Options, Row, Saved, Side}

  @typedoc "The seconds of a side's calls, and the bytes that one holds at its peak."
  @type figures :: %{first: float(), warm: float() | nil, peak: integer() | nil, digest: [map()]}

  @typedoc "Figures by side, and what went wrong. A result with `:faults` counts toward no target."
  @type result :: %{
          row: Row.t(),
          figures: %{atom() => figures()},
          checked: boolean(),
          faults: [String.t()],
          notes: [String.t()]
        }

  @turns 3
  @turn_seconds 0.12

  # A sample is a run of calls with one wait at its end, long enough to hide that wait.
  @sample_seconds %{gpu: 0.03, cpu: 0.015, models: 0.015, programs: 0.015, training: 0.015}

  @spec row(Row.t(), %{atom() => pid()}, map() | nil, Options.t()) :: result()
  def row(row, sides, saved, options) do
    if Options.time_left(options) == 0 do
      %{row: row, figures: %{}, checked: false, faults: ["not run: time is up"], notes: []}
    else
      live = for name <- row.sides, side = sides[name], do: {name, side}
      outcomes = live |> Enum.map(&prepare(&1, row)) |> time(row, options) |> weigh(row)
      judge(row, outcomes, Saved.figures(saved, row), options)
    end
  end

  defp prepare({name, side}, row) do
    if row.timed == :both and name != :torch, do: Side.stop(side)

    with {:ok, %{"first" => first, "digest" => digest}} <-
           Side.ask(side, :prepare, Row.request(row)) do
      {:ok,
       %{side: side, first: first, digest: digest, calls: 1, count: 1, samples: [], peak: nil}}
    end
    |> then(&{name, &1})
  end

  defp time(outcomes, %{timed: :first}, _options), do: outcomes
  defp time(outcomes, _row, %{tiny: true}), do: each(outcomes, &turn/1)

  defp time(outcomes, _row, options) do
    outcomes = each(outcomes, &calibrate(&1, options.suite))

    Enum.reduce(1..@turns, outcomes, fn _, outcomes ->
      outcomes |> each(&turn/1) |> Enum.split(1) |> then(fn {first, rest} -> rest ++ first end)
    end)
  end

  # After the timing, since PyTorch's profiler is not free.
  defp weigh(outcomes, %{memory: false}), do: outcomes

  defp weigh(outcomes, _row) do
    {weighed, others} = Keyword.split(outcomes, [:rexla, :torch])
    each(weighed, &peak/1) ++ others
  end

  defp peak(state),
    do: with({:ok, bytes} <- Side.ask(state.side, :peak), do: {:ok, %{state | peak: bytes}})

  defp each(outcomes, fun) do
    for {name, outcome} <- outcomes, do: {name, with({:ok, state} <- outcome, do: fun.(state))}
  end

  # This also warms the side up, with as many calls in flight as it will have when it is timed.
  # On a GPU an early call may still record a graph or reserve memory, so the best of three counts.
  defp calibrate(%{calls: calls} = state, suite) do
    request = %{calls: calls, count: if(suite == :gpu, do: 3, else: 1)}

    with {:ok, samples} <- Side.ask(state.side, :time, request) do
      {seconds, wanted} = {Enum.min(samples), @sample_seconds[suite]}

      if seconds * calls < wanted / 2,
        do: calibrate(%{state | calls: ceil(wanted / max(seconds, 1.0e-7))}, suite),
        else: {:ok, %{state | count: ceil(@turn_seconds / (seconds * calls))}}
    end
  end

  defp turn(state) do
    with {:ok, samples} <- Side.ask(state.side, :time, Map.take(state, [:calls, :count])),
         do: {:ok, %{state | samples: samples ++ state.samples}}
  end

  defp judge(row, outcomes, saved, options) do
    figures =
      for {name, {:ok, state}} <- outcomes, into: saved do
        warm = Bench.median(state.samples)
        {name, %{first: state.first, digest: state.digest, warm: warm, peak: state.peak}}
      end

    {notes, faults} = failures(outcomes)
    reference = if figures[row.reference], do: row.reference, else: hd(row.sides)
    {wanted, others} = Map.pop(figures, reference)
    checked = figures[hd(row.sides)] != nil and others != %{}

    differences =
      for {name, theirs} <- others,
          checked,
          difference = Agreement.difference(wanted.digest, theirs.digest, row),
          do: "#{Side.label(reference)} and #{Side.label(name)} disagree: #{difference}"

    faults = faults ++ differences ++ unchecked(row, checked, options)
    %{row: row, figures: figures, checked: checked, faults: faults, notes: notes}
  end

  # A peer's failure is not Rexla's, and a missing peer is reported once, in the header.
  defp failures(outcomes) do
    failed =
      for {name, {kind, why}} <- outcomes,
          kind == :error or (kind == :missing and name not in Side.peers()),
          do: {name in Side.peers(), "#{Side.label(name)} failed: #{why}"}

    {for({true, text} <- failed, do: text), for({false, text} <- failed, do: text)}
  end

  # Agreement is all that a tiny run is for.
  defp unchecked(%{sides: [_, _ | _], group: group}, false, %{tiny: true, alone: false})
       when group != :probe,
       do: ["there is nothing to compare"]

  defp unchecked(_row, _checked, _options), do: []
end
