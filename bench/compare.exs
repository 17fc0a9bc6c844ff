# The same work in Rexla and its peers. See docs/internals/benchmarks.md, and run it with `scripts/bench`.

Code.require_file("support.exs", __DIR__)

for name <- ~w(options row side agreement saved measure target report),
    do: Code.require_file("harness/#{name}.exs", __DIR__)

for name <- ~w(shapes extents networks gpu cpu language models programs training),
    do: Code.require_file("suites/#{name}.exs", __DIR__)

alias Bench.{Measure, Options, Report, Saved, Side}

options = Options.parse!(System.argv())

suites = %{
  gpu: Bench.GPU,
  cpu: Bench.CPU,
  models: Bench.Models,
  programs: Bench.Programs,
  training: Bench.Training
}

suite = Map.fetch!(suites, options.suite)
all = suite.rows(options)
rows = Options.select!(all, options)
saved = Saved.read!(options)

sides = Side.start_all(rows, options)
Report.header(sides, saved, options)

results =
  Enum.reduce(rows, [], fn row, done ->
    results = done ++ [Measure.row(row, sides, saved, options)]
    Report.row(results, options)
    results
  end)

Enum.each(sides, fn {_name, side} -> Side.stop(side) end)
Report.targets(suite.targets(), all, results, options)
Saved.write!(results, options)
Report.verdict(results) || System.halt(1)
