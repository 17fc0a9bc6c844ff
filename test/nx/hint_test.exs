defmodule Rexla.HintTest do
  # The hint is logged once for the whole VM.
  use Rexla.Case, async: false
  import ExUnit.CaptureLog

  setup do
    configure(:compiler_hint, true)
    :persistent_term.erase(Rexla.Evaluated.Hint)
    depth = :erlang.system_flag(:backtrace_depth, 8)
    on_exit(fn -> :erlang.system_flag(:backtrace_depth, depth) end)
  end

  defp chain(x, ops), do: Enum.reduce(1..ops, x, fn _, y -> Nx.max(x, y) end)
  defp run(ops), do: Nx.Defn.jit_apply(&chain(&1, ops), [Nx.tensor([1])])
  defp logged(fun), do: capture_log(fn -> fun |> Task.async() |> Task.await() end)

  test "a long defn with no compiler logs it once" do
    log = logged(fn -> for _ <- 1..3, do: run(200) end)
    assert [_, _] = String.split(log, "op by op")
    assert log =~ "default_defn_options: [compiler: Rexla]"
    assert log =~ ~r/faster, and mends .* gradient of while/
    assert logged(fn -> run(200) end) == ""
  end

  test "short ones do not, however many, nor do plain ops" do
    assert logged(fn -> for _ <- 1..200, do: run(20) end) == ""
    assert logged(fn -> chain(Nx.tensor([1]), 2000) end) == ""

    for last <- [&Nx.reshape(&1, {1, 1}), &Nx.cumulative_sum/1, &{&1, %{a: &1}}] do
      short = Nx.Defn.jit(&last.(chain(&1, 5)))
      assert logged(fn -> for _ <- 1..200, do: short.(Nx.tensor([1])) end) == ""
    end
  end

  test "it is not logged if it is turned off, or if the evaluator was chosen" do
    for compiler <- [Nx.Defn.Evaluator, Rexla] do
      assert logged(fn ->
               Nx.Defn.default_options(compiler: compiler)
               Nx.Defn.jit_apply(&chain(&1, 200), [Nx.tensor([1])], compiler: Nx.Defn.Evaluator)
             end) == ""
    end

    configure(:compiler_hint, false)
    assert logged(fn -> run(200) end) == ""
  end
end
