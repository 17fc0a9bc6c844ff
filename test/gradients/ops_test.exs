for name <- ~w(differences ops programs), do: Code.require_file("#{name}.exs", __DIR__)

defmodule Rexla.Gradients.OpsTest do
  # Gradients against central differences, for each op with random options, alone and in larger programs.
  #
  # REXLA_GRADIENT_ROUNDS is the number of rounds, and REXLA_FUZZ_SEED the seed of the first. The others
  # have the seeds that follow, so a failing round can be run alone.
  use ExUnit.Case, async: true
  alias Rexla.Gradients.{Differences, Ops, Programs}

  @moduletag :fuzz
  if System.get_env("REXLA_GRADIENT_ROUNDS"), do: @moduletag(timeout: :infinity)

  for op <- Ops.all() do
    test "the gradient of #{op} agrees with differences" do
      op = unquote(op)
      first = setting("REXLA_FUZZ_SEED", 1)

      for seed <- first..(first + setting("REXLA_GRADIENT_ROUNDS", 1) - 1)//1 do
        :rand.seed(:exsss, {seed, :erlang.phash2(op), 0})

        # Nx refuses many shapes and options, but an op that is never judged would go unseen.
        assert Enum.any?(1..100, fn _ -> judged?(:alone, op, seed) end)
        for form <- forms(), do: judged?(form, op, seed)
      end
    end
  end

  test "a wrong gradient is found" do
    :rand.seed(:exsss, 1)
    slightly_off = fn [x] -> Nx.Defn.Kernel.custom_grad(x, [x], &[Nx.multiply(&1, 1.0001)]) end
    assert {:error, _} = Differences.check(slightly_off, [Differences.random({1})])
  end

  defp forms do
    if System.get_env("REXLA_SIM_PROFILE"),
      do: [Enum.random(Programs.forms())],
      else: Programs.forms()
  end

  defp judged?(form, op, seed) do
    case Programs.check(form, op) do
      {{:error, message}, text} -> flunk("REXLA_FUZZ_SEED=#{seed}\n#{text}\n#{message}")
      {result, _} -> result == :ok
    end
  end

  defp setting(name, default), do: String.to_integer(System.get_env(name, "#{default}"))
end
