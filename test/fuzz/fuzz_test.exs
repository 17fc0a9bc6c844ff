for name <- ~w(numbers draw ops scalar oracle program check),
    do: Code.require_file("#{name}.exs", __DIR__)

defmodule Rexla.FuzzTest do
  # Random Nx programs against `Nx.BinaryBackend`, which checks the lowering.
  #
  # REXLA_FUZZ_GRAPHS is the number of programs, and REXLA_FUZZ_SEED the seed of the first. The
  # others have the seeds that follow, so a failing program can be run alone.
  use ExUnit.Case, async: true
  alias Rexla.Fuzz.{Check, Ops, Oracle, Program}

  @moduletag :fuzz

  @tag timeout: :infinity
  test "random programs agree with the reference, eagerly and jitted" do
    first = setting("REXLA_FUZZ_SEED", 1)

    count =
      setting("REXLA_FUZZ_GRAPHS", if(System.get_env("REXLA_SIM_PROFILE"), do: 25, else: 100))

    judged =
      Enum.flat_map(first..(first + count - 1)//1, fn seed ->
        case Check.run(Program.new(seed)) do
          {:ok, judged} -> judged
          {:error, report} -> flunk("REXLA_FUZZ_SEED=#{seed} REXLA_FUZZ_GRAPHS=1\n#{report}")
        end
      end)

    IO.puts("\nFuzzed #{count} programs from seed #{first}: #{length(judged)} steps judged")
    # An op that Nx always refuses, or on which the reference always raises, would go unseen.
    if count >= 2000, do: assert(Ops.all() -- judged == [])
  end

  test "a seed gives the same program each time" do
    assert Program.new(7) == Program.new(7)
    assert Program.new(7) != Program.new(8)
  end

  test "a disagreement is found, and shrinks to the step that has it" do
    mistaken = fn
      :reverse, [a, _opts], out -> Oracle.expect(:to_tensor, [a], out)
      op, args, out -> Oracle.expect(op, args, out)
    end

    reports =
      for seed <- 1..60,
          program = Program.new(seed),
          Enum.any?(program, &(&1.op == :reverse)),
          {:error, report} <- [Check.run(program, mistaken)],
          do: report

    assert Enum.any?(reports, &(&1 =~ ~r/\Av\d+ = Nx.to_tensor.*\nv\d+ = Nx.reverse.*\neager, /))
  end

  defp setting(name, default) do
    case Integer.parse(System.get_env(name, "#{default}")) do
      {number, ""} when number >= 0 -> number
      _ -> raise ArgumentError, "#{name} must be a whole number"
    end
  end
end
