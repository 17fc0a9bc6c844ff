for name <- ~w(workers/tensors cliffs/draw cliffs/input cliffs/steps cliffs/case),
    do: Code.require_file("../../bench/#{name}.exs", __DIR__)

defmodule Rexla.CliffsTest do
  # The cases of `scripts/bench cliffs`. Nothing here is timed.
  use Rexla.Case, async: true
  alias Bench.Cliffs.{Case, Input}
  alias Nx.Defn.Composite

  @moduletag :host_only
  @limits %{elements: 512, operations: 2 ** 16}

  test "a seed and a number decide a case" do
    texts = fn seed, numbers -> Enum.map(numbers, &Case.text(Case.draw(seed, &1, @limits))) end
    assert texts.(1, 1..10) == Enum.reverse(texts.(1, 10..1//-1))
    assert MapSet.disjoint?(MapSet.new(texts.(41, 1..16)), MapSet.new(texts.(42, 1..16)))
  end

  test "cases run, and their useful bytes are between those of the results and of all tensors" do
    bytes =
      &([&1] |> Composite.flatten_list() |> Enum.sum_by(fn x -> Nx.byte_size(x) end))

    for number <- 1..60 do
      kase = Case.draw(1, number, @limits)
      args = kase |> Case.inputs() |> Enum.with_index(&Input.make/2) |> List.to_tuple()
      results = Rexla.jit_apply(Case.function(kase), [args], client: :host)
      assert kase.bytes in bytes.(results)..(bytes.(args) + bytes.(results)), Case.text(kase)
    end
  end
end
