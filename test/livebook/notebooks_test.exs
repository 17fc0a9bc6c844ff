Code.require_file("notebook.exs", __DIR__)

defmodule Rexla.NotebooksTest do
  use ExUnit.Case
  alias Rexla.Notebook

  @moduletag :mix
  @compile {:no_warn_undefined, Kino.Test}

  @notebooks ~w(getting_started quantization text training)

  for name <- @notebooks,
      why = Notebook.obstacle(name),
      do: IO.puts("Left out: the notebook #{name}, as #{why}")

  test "each notebook is tested, installs this checkout, and is formatted as Livebook leaves it" do
    assert Enum.sort(Notebook.names()) == @notebooks

    for name <- @notebooks do
      assert {[{:rexla, path: path} | _], _} = Notebook.setup(name)
      assert path == File.cwd!()

      for {source, _line} <- Notebook.sources(name),
          do: assert(IO.iodata_to_binary([Code.format_string!(source), ?\n]) == source)
    end
  end

  describe "the notebook" do
    @describetag :host_only
    @describetag :capture_log

    @tag skip: Notebook.obstacle("getting_started")
    test "getting_started computes the same in each way, and fuses as it says" do
      %{ways: ways, explanation: explanation, profile: profile} =
        Notebook.evaluate("getting_started")

      [expected | others] = for {_, _, fun} <- ways, do: fun.()
      assert %Nx.BinaryBackend{} = expected.data

      for found <- others,
          do: assert(Nx.to_number(Nx.all_close(found, expected, atol: 1.0e-8)) == 1)

      assert [%{ops: first}, %{skeleton: "contract"}, %{skeleton: "rows"}] = explanation.kernels
      assert "tanh" in first and length(profile.kernels) == 3
    end

    @tag skip: Notebook.obstacle("text")
    test "text finds the nearest sentence and answers the question" do
      %{ranking: [best | _], answer: answer} = Notebook.evaluate("text")
      assert best.sentence == "The cat sleeps on the sofa."
      assert answer =~ "Paris"
    end

    @tag skip: Notebook.obstacle("quantization")
    test "quantization saves a sixth of the weights' size, and answers from the file" do
      %{path: path, megabytes: megabytes, answer: answer} = Notebook.evaluate("quantization")
      File.rm!(path)
      assert megabytes in 85..95
      assert answer =~ "Paris"
    end

    @tag skip: Notebook.obstacle("training")
    test "training learns the spirals, and plots a falling loss" do
      %{accuracy: accuracy, plot: plot} = Notebook.evaluate("training")
      assert accuracy > 0.95

      %{datasets: [[_, points]]} = Kino.Test.connect(plot, nil, 10_000)
      assert Enum.map(points, & &1.epoch) == Enum.to_list(1..40)
      assert List.last(points).loss < hd(points).loss / 4
    end
  end
end
