for name <- ~w(options row side target),
    do: Code.require_file("../../bench/harness/#{name}.exs", __DIR__)

for name <- ~w(shapes extents networks cpu language models training),
    do: Code.require_file("../../bench/suites/#{name}.exs", __DIR__)

defmodule Rexla.BenchSuitesTest do
  # The rows and targets of `scripts/bench`. Nothing here runs a workload.
  use ExUnit.Case, async: true
  alias Bench.{CPU, Extents, Models, Target, Training}

  describe "drawn shapes" do
    test "follow from the seed, and every row keeps a name of its own" do
      names = fn seed -> Enum.map(CPU.rows(%{tiny: false, seed: seed}), & &1.name) end
      assert names.(1) == names.(1)
      assert length(names.(1) -- names.(2)) > length(names.(1)) / 2
      for seed <- -2..10, do: assert(names.(seed) == Enum.uniq(names.(seed)))
    end

    test "keep their alignment, windows and work" do
      for seed <- 1..50 do
        {_, aligned, _} = Extents.draw({:product, [1024, 1024, 1024], []}, seed)
        assert Enum.all?(aligned, &(rem(&1, 64) == 0))
        assert_in_delta Enum.product(aligned) / 1024 ** 3, 1, 0.25

        assert {_, [1, k, n], _} = Extents.draw({:product, [1, 1531, 250], []}, seed)
        assert {rem(k, 2), rem(n, 4)} == {1, 2}

        assert {_, [_, _, 11, _, _], _} =
                 Extents.draw({:conv, [8, 56, 11, 64, 64], stride: 1}, seed)

        {_, [_, prime], _} = Extents.draw({:fft, [64, 1009], []}, seed)
        assert Enum.all?(2..(prime - 1), &(rem(prime, &1) != 0))
      end
    end
  end

  describe "targets" do
    test "a row near the peak is excused from the worst ratio, unless its type has a higher peak" do
      # Every row runs at the probes' rates, and on the named ones the peers take half as long.
      slow = fn prefix ->
        fn row ->
          ours = with({_unit, amount} <- row.work || 1.0, do: amount / 1.0e9)
          theirs = if String.starts_with?(row.name, prefix), do: ours / 2, else: ours
          %{rexla: %{warm: ours}, jax: %{warm: theirs}, torch: %{warm: theirs}}
        end
      end

      assert judge(CPU, "the worst row", slow.("product f32")) == {1.0, "met"}
      assert judge(CPU, "the worst row", slow.("product bf16")) == {0.5, "NOT MET"}
      assert judge(CPU, "the worst row", slow.("sort")) == {0.5, "NOT MET"}
    end

    test "models are judged by the faster runtime, and only if both ran" do
      figures = %{rexla: %{warm: 2.0}, onnxruntime: %{warm: 4.0}, openvino: %{warm: 1.0}}
      assert judge(Models, "the worst f32", fn _ -> figures end) == {0.5, "NOT MET"}
      figures = Map.delete(figures, :openvino)
      assert judge(Models, "the worst f32", fn _ -> figures end) == {nil, "not measured"}
    end

    test "padding is judged by the time after the first token" do
      figures = fn %{options: options} ->
        {padding, tokens} = {options[:padding] || 0, options[:tokens] || 1}
        %{rexla: %{warm: 1 + padding + (tokens - 1) * if(padding > 0, do: 2, else: 1)}}
      end

      assert judge(Models, "decoding after padding", figures) == {0.5, "NOT MET"}
    end

    test "a step's peak memory must be strictly below PyTorch's" do
      peaks = fn ours -> fn _ -> %{rexla: %{peak: ours}, torch: %{peak: 4}} end end
      assert judge(Training, "the worst step's peak", peaks.(3)) == {75.0, "met"}
      assert judge(Training, "the worst step's peak", peaks.(4)) == {100.0, "NOT MET"}
    end
  end

  defp judge(suite, label, figures) do
    rows = suite.rows(%{tiny: false, seed: 1})
    results = for row <- rows, do: %{row: row, faults: [], figures: figures.(row)}
    target = Enum.find(suite.targets(), &String.starts_with?(&1.label, label))
    Target.judge(target, rows, results)
  end
end
