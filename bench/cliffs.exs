# Looks for ops that take far longer than their work should. See docs/internals/benchmarks.md, and run
# it with `scripts/bench cliffs`.

Code.require_file("support.exs", __DIR__)
Code.require_file("workers/tensors.exs", __DIR__)

for name <- ~w(draw input steps case clock counters search),
    do: Code.require_file("cliffs/#{name}.exs", __DIR__)

Application.put_env(:rexla, :check_recompilation, :infinity)
Bench.Cliffs.Search.main(System.argv())
