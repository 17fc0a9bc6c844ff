defmodule Rexla.DiagramTest do
  use ExUnit.Case, async: true
  import Nx.Defn
  alias Rexla.Kino.{Lanes, Rows}

  doctest Rexla.Explanation

  @square Nx.template({40, 40}, :f32)

  defn residual(x, w), do: Nx.dot(Nx.dot(x, w), Nx.dot(w, x))

  defn power(x, w) do
    {x, _} = while({x, w}, Nx.sum(x) < 100, do: {Nx.dot(x, w), w})
    Nx.dot(x, x)
  end

  defn either(flag, x), do: Nx.dot(if(flag, do: Nx.dot(x, x), else: Nx.exp(x)), x)
  defn patched(x, at), do: x |> Nx.dot(x) |> Nx.put_slice([at, 0], Nx.exp(x[0..1]))
  defn watched(x), do: x |> Nx.dot(x) |> hook(:seen, & &1) |> Nx.dot(x)

  defn swapped(x) do
    while {a = x, b = x + 1}, _ <- 1..1000 do
      {b, Nx.sin(a) * b}
    end
  end

  defp layers(x, weights) do
    layer = fn w, x -> x |> Nx.dot(w) |> Nx.tanh() |> Nx.dot(w) |> Nx.add(x) end
    weights |> Tuple.to_list() |> Enum.reduce(x, layer) |> then(&Nx.dot(&1, &1[0]))
  end

  defp explain(fun, args), do: Rexla.explain(fun, args, client: :host)

  # Each row as its number, its depth, what it is, and the numbers that it reads.
  defp outline(fun, args) do
    %{kernels: kernels, plan: plan} = explain(fun, args)

    for row <- Rows.new(plan) do
      kind =
        case row.kind do
          {:kernel, position} -> Enum.at(kernels, position).skeleton
          {:update, _} -> :update
          other -> other
        end

      {row.number, length(row.frames), kind, Enum.sort(Enum.flat_map(row.reads, &elem(&1, 0)))}
    end
  end

  test "a row reads from the rows that made its operands" do
    assert outline(&residual/2, [@square, @square]) == [
             {1, 0, :input, []},
             {2, 0, :input, []},
             {3, 0, "contract", [1, 2]},
             {4, 0, "contract", [1, 2]},
             {5, 0, "contract", [3, 4]},
             {6, 0, :output, [5]}
           ]
  end

  test "state that a loop changes comes from the loop, and the rest from where it was made" do
    assert outline(&power/2, [@square, @square]) == [
             {1, 0, :input, []},
             {2, 0, :input, []},
             {3, 1, :while, [1]},
             {4, 1, "reduce", [3]},
             {nil, 1, :do, []},
             {5, 1, "contract", [2, 3]},
             {6, 0, "contract", [5]},
             {7, 0, :output, [6]}
           ]
  end

  test "the result of a branch comes from either side" do
    assert outline(&either/2, [Nx.template({}, :u8), @square]) == [
             {1, 0, :input, []},
             {2, 0, :input, []},
             {3, 1, :cond, [1]},
             {4, 1, "contract", [2]},
             {nil, 1, :else, []},
             {5, 1, "map", [2]},
             {6, 0, "contract", [2, 4, 5]},
             {7, 0, :output, [6]}
           ]
  end

  test "an update reads what it overwrites, and a hook is a row" do
    assert outline(&patched/2, [@square, Nx.template({}, :s32)]) == [
             {1, 0, :input, []},
             {2, 0, :input, []},
             {3, 0, "contract", [1]},
             {4, 0, :update, [1, 2, 3]},
             {5, 0, :output, [4]}
           ]

    assert outline(&watched/1, [@square]) == [
             {1, 0, :input, []},
             {2, 0, "contract", [1]},
             {3, 0, :host_call, [2]},
             {4, 0, "contract", [1, 2]},
             {5, 0, :output, [4]}
           ]
  end

  test "a deep model has the rows of one layer, and what follows reads from those" do
    assert outline(&layers/2, [@square, Tuple.duplicate(@square, 200)]) == [
             {nil, 0, :inputs, []},
             {nil, 1, {:copies, 200}, []},
             {1, 1, "contract", [:input]},
             {2, 1, "contract", [1, :input]},
             {3, 0, "contract", [2]},
             {4, 0, :output, [3]}
           ]
  end

  test "on the default client, every kind of plan has typed results and reads only from above" do
    for fun <- [
          &swapped/1,
          &Nx.LinAlg.pinv/1,
          &Nx.LinAlg.lu/1,
          &Nx.fft/1,
          &Nx.concatenate([&1, Nx.dot(&1, &1), Nx.sort(&1)]),
          &Nx.indexed_add(&1, Nx.iota({3, 1}), &1[0..2], axes: [0]),
          &Nx.reduce(&1, 0, [axes: [0]], fn a, b -> Nx.max(a, b) end),
          &Nx.Random.shuffle(Nx.Random.key(1), &1),
          &{&1, Nx.tensor([1, 2])}
        ],
        opts <- [[], [lazy_transfers: :always]] do
      explanation = Rexla.explain(fun, [@square], opts)
      for kernel <- explanation.kernels, do: assert([{{_, _}, _} | _] = kernel.results)

      for row <- Rows.new(explanation.plan),
          {makers, _} <- row.reads,
          maker <- makers,
          do: assert(maker == :constant or maker < row.number)

      assert Rexla.Kino.html(explanation) =~ ">output</span>"
    end
  end

  test "a gradient keeps within ten lanes, and says that edges are left out" do
    loss = &Nx.sum(Enum.reduce(Tuple.to_list(&2), &1, fn w, x -> Nx.tanh(Nx.dot(x, w)) end))
    weights = List.to_tuple(for n <- 40..69, do: Nx.template({n, n + 1}, :f32))
    explanation = explain(&Nx.Defn.grad(&2, fn ws -> loss.(&1, ws) end), [@square, weights])

    assert Rexla.Kino.html(explanation) =~ "The longest edges are named and not drawn."
    refute Rexla.Kino.html(explain(&residual/2, [@square, @square])) =~ "not drawn"
  end

  test "no edge runs through another's dot, and short edges are all drawn" do
    for seed <- 1..50 do
      :rand.seed(:exsss, seed)
      edges = Enum.uniq(for to <- 2..80, _ <- 1..2, do: {max(to - :rand.uniform(seed), 1), to})
      {lanes, drawn} = Lanes.assign(Enum.to_list(1..80), edges)

      assert Enum.max(Map.values(lanes)) < 10
      assert for({from, to} <- edges -- drawn, to - from <= 7, do: to) == []

      for {from, to} <- drawn,
          row <- (from + 1)..(to - 1)//1,
          do: assert(lanes[row] != lanes[from])
    end
  end

  test "inspect keeps to its limit, and to_string has every kernel" do
    explanation = explain(&{Nx.dot(&1, &1), Nx.exp(&1), Nx.sum(&1, axes: [0])}, [@square])
    assert inspect(explanation, limit: 1) =~ ~r/ops\n +0 .*\n +\.\.\. and 2 more\n>$/
    assert to_string(explanation) =~ ~r/\n2 /
    assert to_string(explain(& &1, [@square])) == "0 kernels, 0 launches, peak 0 B"
  end
end
