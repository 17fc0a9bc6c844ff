defmodule Rexla.Kino.Doctor do
  @moduledoc false
  # The doctor's report: the verdict, the table of facts, and each problem with its remedy.

  alias Rexla.Doctor.Text

  @spec view(Rexla.Doctor.report()) :: Rexla.Kino.HTML.t()
  def view(report) do
    [
      {:p, [class: "verdict #{outcome(report.ok)}"], Text.verdict(report)},
      {:table, [class: "facts"], Enum.map(Text.facts(report), &fact/1)},
      Enum.map(report.problems, &problem/1)
    ]
  end

  defp fact({label, text, ok}),
    do: {:tr, [], [{:th, [], label}, {:td, [class: ok != nil and outcome(ok)], text}]}

  defp problem(problem) do
    rows = [{"Found", problem.detail, nil}, {"Remedy", with_code(problem.remedy), nil}]

    {:div, [class: "problem"],
     [
       {:b, [], "#{problem.subject}: #{problem.message}"},
       {:table, [class: "facts"], Enum.map(rows, &fact/1)}
     ]}
  end

  defp with_code(text) do
    text
    |> String.split("`")
    |> Enum.with_index(&if(rem(&2, 2) == 1, do: {:code, [], &1}, else: &1))
  end

  defp outcome(ok), do: if(ok, do: "passed", else: "failed")
end
