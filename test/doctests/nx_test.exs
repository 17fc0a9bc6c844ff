Code.require_file("example.exs", __DIR__)
Code.require_file("judge.exs", __DIR__)

defmodule Rexla.Doctests.NxTest do
  # Every example in the documentation of the installed Nx, on the default client.
  use ExUnit.Case, async: true
  alias Rexla.Doctests.{Example, Judge}

  @moduletag :doctests

  @modules [Nx, Nx.LinAlg, Nx.Random]
  @verdicts [:exact, :by_value, :by_reconstruction]

  # An example is found by its function and a piece of its text, which hold across versions.
  @skips [
    {"triangular_solve/3", "singular", "a singular system gives Inf or NaN, and does not raise"}
  ]

  # A number may differ from the printed one in its last bit. These functions need more.
  @default_bound {:own, 1}
  @bounds %{
    "sigmoid/1" => {:own, 2},
    "triangular_solve/3" => {:own, 2},
    # The printed f64 numbers come from an approximation that is only good for f32.
    "erf_inv/1" => {:own, 2 ** 29},
    # Small elements are differences of large ones.
    "cholesky/1" => {:largest, 2},
    "lu/1" => {:largest, 2},
    "multivariate_normal/4" => {:largest, 2},
    # The cube of an inverse whose condition number is 60: the printed one is off by 38 units, and
    # one that a GPU computes in single precision by as many the other way.
    "matrix_power/2" => {:largest, 128},
    # The printed numbers come from an iteration that stops early, and are this far from the truth.
    "least_squares/3" => {:largest, 16},
    "pinv/2" => {:largest, 128}
  }

  skip = fn example ->
    Enum.find_value(@skips, fn {function, piece, reason} ->
      texts = Enum.flat_map(example.steps, &Tuple.to_list/1)
      example.function == function and Enum.any?(texts, &(&1 =~ piece)) and reason
    end)
  end

  examples = Enum.flat_map(@modules, &Example.all/1)
  @skipped for example <- examples, reason = skip.(example), do: {Example.name(example), reason}

  setup_all do
    {:ok, tally} = Agent.start(fn -> [] end)

    on_exit(fn ->
      IO.puts(summary(Agent.get(tally, & &1)))
      Agent.stop(tally)
    end)

    %{tally: tally}
  end

  for example <- examples do
    @tag example: example, skip: skip.(example) || false
    test(Example.name(example), context, do: check(context))
  end

  test "every prompt belongs to an example" do
    for module <- @modules do
      prompts =
        for {_, text} <- Example.docs(module), _ <- Regex.scan(~r/^\s*iex\W/m, text), do: 1

      steps = Enum.flat_map(Example.all(module), & &1.steps)
      assert steps != [] and length(steps) == length(prompts)
    end
  end

  test "each reason to skip is for a single example" do
    assert Enum.sort(for {_, why} <- @skipped, do: why) ==
             Enum.sort(for {_, _, why} <- @skips, do: why)
  end

  # The other two modules are written in `defn`, so they run op by op and also compiled.
  defp check(%{example: example, tally: tally}) do
    compilers = if example.module == Nx, do: [Nx.Defn.Evaluator], else: [Nx.Defn.Evaluator, Rexla]
    bound = Map.get(@bounds, example.function, @default_bound)
    verdicts = Enum.flat_map(compilers, &Judge.verdicts(example, &1, bound))
    weakest = @verdicts |> Enum.reverse() |> Enum.find(:exact, &(&1 in verdicts))
    Agent.update(tally, &[{example.module, weakest} | &1])
  end

  defp summary(passed) do
    counts =
      for module <- @modules do
        [exact, value, rebuilt] = for v <- @verdicts, do: Enum.count(passed, &(&1 == {module, v}))
        skipped = Enum.count(@skipped, &String.starts_with?(elem(&1, 0), "#{inspect(module)} "))

        "Doctests of #{inspect(module)} (#{length(Example.all(module))}): #{exact} exact, " <>
          "#{value} by value, #{rebuilt} by reconstruction, #{skipped} skipped"
      end

    skipped = for {name, reason} <- @skipped, do: "Skipped #{name}: #{reason}"
    Enum.join(["" | counts ++ skipped], "\n")
  end
end
