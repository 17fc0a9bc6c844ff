Code.require_file("example.exs", __DIR__)
Code.require_file("judge.exs", __DIR__)

defmodule Rexla.Doctests.JudgeTest do
  # The harness must fail on a wrong result.
  use ExUnit.Case, async: true
  alias Rexla.Doctests.{Example, Judge}

  @moduletag :doctests

  # An example that runs `found` on Rexla, and shows what `expected` gives on the reference.
  defp verdicts(found, expected, bound \\ {:own, 1}) do
    {shown, _} = Nx.with_default_backend(Nx.BinaryBackend, fn -> Code.eval_string(expected) end)
    code = "if elem(Nx.default_backend(), 0) == Rexla.Backend, do: #{found}, else: #{expected}"
    judge("iex> #{code}\n#{inspect(shown)}", bound)
  end

  defp judge(text, bound \\ {:own, 1}) do
    [steps] = Example.parse(text)
    example = %Example{module: Nx, function: "made_up/1", number: 1, steps: steps}
    Judge.verdicts(example, Nx.Defn.Evaluator, bound)
  end

  defp rejects(fun), do: assert_raise(ExUnit.AssertionError, fun)

  test "a number passes up to its bound and no further" do
    assert verdicts("Nx.f32(1)", "Nx.f32(1)") == [:exact]
    assert verdicts("Nx.f32(1 + 2 ** -23)", "Nx.f32(1)") == [:by_value]
    rejects(fn -> verdicts("Nx.f32(1 + 2 ** -22)", "Nx.f32(1)") end)

    assert verdicts("Nx.f32([1, 2 ** -23])", "Nx.f32([1, 0])", {:largest, 1}) == [:by_value]
    rejects(fn -> verdicts("Nx.f32([1, 2 ** -23])", "Nx.f32([1, 0])") end)
    rejects(fn -> verdicts("Nx.f32([1, 2 ** -22])", "Nx.f32([1, 0])", {:largest, 1}) end)
  end

  test "all else must be the same" do
    for {found, expected} <- [
          {"Nx.s32(2 ** 30 + 1)", "Nx.s32(2 ** 30)"},
          {"Nx.f32(:nan)", "Nx.f32(1)"},
          {"Nx.f32(:neg_infinity)", "Nx.f32(:infinity)"},
          {"Nx.complex(1, 1)", "Nx.complex(1, -1)"},
          {"Nx.f64(1)", "Nx.f32(1)"},
          {"Nx.f32([1])", "Nx.f32(1)"},
          {"Nx.tensor([1], names: [:x])", "Nx.tensor([1])"},
          {"Nx.vectorize(Nx.f32([1]), :x)", "Nx.vectorize(Nx.f32([1]), :y)"},
          {"[1, 2]", "[1, 3]"}
        ] do
      rejects(fn -> verdicts(found, expected) end)
    end
  end

  test "the text is the authority, and errors must match" do
    rejects(fn -> judge("iex> Nx.f32(1)\n#Nx.Tensor<\n  f32\n  2.0\n>") end)
    assert judge("iex> raise \"this\"\n** (RuntimeError) this") == [:exact]
    rejects(fn -> judge("iex> raise \"that\"\n** (RuntimeError) this") end)
    rejects(fn -> judge("iex> Nx.f32(1)\n** (RuntimeError) this") end)
    assert_raise RuntimeError, fn -> judge("iex> raise \"this\"") end
  end

  test "a result from another backend does not count" do
    rejects(fn -> verdicts("Nx.tensor(1, backend: Nx.BinaryBackend)", "Nx.tensor(1)") end)
  end

  test "factors may change sign together, and nothing else" do
    a = Nx.f32([[2, 0], [0, 1]])
    [same, flip, swap] = Enum.map([[1, 0, 0, 1], [-1, 0, 0, 1], [0, 1, 1, 0]], &square/1)

    assert Judge.factors_of?("qr/2", a, {flip, square([-2, 0, 0, 1])})
    refute Judge.factors_of?("qr/2", a, {flip, a})
    refute Judge.factors_of?("qr/2", a, {a, same})
    refute Judge.factors_of?("qr/2", a, {swap, square([0, 1, 2, 0])})

    assert Judge.factors_of?("eigh/2", a, {Nx.f32([2, 1]), flip})
    refute Judge.factors_of?("eigh/2", a, {Nx.f32([2.00001, 1]), flip})
    refute Judge.factors_of?("eigh/2", a, {Nx.f32([1, 2]), swap})

    assert Judge.factors_of?("svd/2", a, {flip, Nx.f32([2, 1]), flip})
    refute Judge.factors_of?("svd/2", a, {flip, Nx.f32([2, 1]), same})
    refute Judge.factors_of?("svd/2", a, {flip, Nx.f32([-2, 1]), same})
    refute Judge.factors_of?("svd/2", a, {same, Nx.f32([1, 1]), a})
  end

  defp square(numbers), do: numbers |> Nx.f32() |> Nx.reshape({2, 2})
end
