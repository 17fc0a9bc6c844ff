defmodule Rexla.ProfileTest do
  use Rexla.Case, async: true
  import Nx.Defn

  @compile {:no_warn_undefined, {Nx, :donatable, 1}}

  defn scanned(x), do: Nx.cumulative_sum(Nx.dot(x, x), axis: 1)

  # The hook keeps the loop from becoming a region, which would be one launch.
  defn looped(x, trips) do
    {x, _} = while({x, trips}, trips > 0, do: {hook(Nx.cumulative_sum(x), & &1), trips - 1})
    x
  end

  # The scan keeps a GPU from computing both sides.
  defn branched(x, flag), do: if(flag, do: Nx.exp(x), else: Nx.cumulative_sum(Nx.tanh(x)))
  defn hooked(x), do: Nx.exp(hook(x + 1, :seen))

  defp with_op(profile, op), do: Enum.find(profile.kernels, &(op in &1.ops))

  defp assert_consistent(%{kernels: kernels, spans: spans} = profile) do
    assert kernels == Enum.sort_by(kernels, & &1.time, :desc)
    assert_in_delta profile.kernel_time, Enum.sum_by(spans, &elem(&1, 2)), 0.01
    assert Enum.frequencies_by(spans, &elem(&1, 0)) == Map.new(kernels, &{&1.position, &1.runs})

    for [{_, start, time}, {_, next, _}] <- Enum.chunk_every(spans, 2, 1, :discard),
        do: assert(time >= 0 and start + time <= next + 0.001)
  end

  test "kernels and routines have times, and rates that follow from their counts" do
    x = Nx.iota({8, 8}, type: :f32)
    profile = Rexla.profile(&scanned/1, [x])
    assert_consistent(profile)
    assert {product, scan} = {with_op(profile, "dot"), with_op(profile, "scan")}
    assert {product.flops, scan.flops, scan.skeleton} == {2 * 8 * 8 * 8, 64, "routine"}

    for kernel <- [product, scan] do
      assert kernel.time > 0
      assert_in_delta kernel.gflop_per_s * kernel.time * 1000, kernel.flops, 1.0e-6
      assert_in_delta kernel.gb_per_s * kernel.time * 1000, kernel.bytes_read + 256, 1.0e-6
      assert Enum.at(Rexla.explain(&scanned/1, [x]).kernels, kernel.position).text == kernel.text
    end
  end

  test "a routine is credited with the textbook count of its operations" do
    [batch, complex] = [Nx.template({2, 6, 6}, :f32), Nx.template({6, 6}, :c64)]
    tall = Nx.template({12, 6}, :f32)

    for {fun, args, flops} <- [
          {&Nx.fft/1, [Nx.template({3, 8}, :c64)], 3 * 5 * 8 * 3},
          {&Nx.LinAlg.cholesky/1, [batch], 2 * 72},
          {&Nx.LinAlg.cholesky/1, [complex], 4 * 72},
          {&Nx.LinAlg.lu/1, [batch], 2 * 144},
          {&Nx.LinAlg.triangular_solve/2, [batch, Nx.template({2, 6, 5}, :f32)], 2 * 36 * 5},
          {&Nx.LinAlg.qr/1, [tall], 4 * 36 * 10},
          {&Nx.LinAlg.eigh/1, [batch], 2 * 9 * 216},
          {&Nx.LinAlg.svd(&1, full_matrices?: false), [tall], 14 * 12 * 36 + 8 * 216},
          {&Nx.argsort/1, [Nx.template({500}, :f32)], 0}
        ] do
      %{kernels: kernels} = Rexla.explain(fun, args, client: :host)
      assert for(%{skeleton: "routine"} = routine <- kernels, do: routine.flops) == [flops]
    end
  end

  test "each trip of a loop is counted, and a branch that is not taken is left out" do
    profile = Rexla.profile(&looped/2, [Nx.tensor([0.0, 0.0]), 600], runs: 1)
    assert_consistent(profile)
    assert with_op(profile, "scan").runs == 600

    profile = Rexla.profile(&branched/2, [Nx.iota({4}, type: :f32), 1], runs: 1)
    assert with_op(profile, "exp") && !with_op(profile, "tanh")
  end

  test "hooks run in each call" do
    hooks = %{seen: &send(self(), {:seen, Nx.to_number(&1)})}
    assert_consistent(Rexla.profile(&hooked/1, [2.0], runs: 2, hooks: hooks))
    assert Process.info(self(), :messages) == {:messages, List.duplicate({:seen, 3.0}, 3)}
  end

  test "it prints a line for each kernel, and a function may have none" do
    profile = Rexla.profile(&scanned/1, [Nx.iota({8, 8}, type: :f32)])
    assert [_, summary, heading, _, _, ">"] = String.split(inspect(profile), "\n")
    assert summary =~ ~r/s on .*, with .*s in 2 launches/
    assert String.split(heading) == ~w(kernel time share runs GB/s GFLOP/s what)
    assert to_string(profile) =~ ~r/% +1 +[\d.]+ +[\d.]+  routine: scan/

    many = %{profile | kernels: List.flatten(List.duplicate(profile.kernels, 15))}
    assert inspect(many) =~ "10 more"
    assert to_string(Rexla.profile(& &1, [Nx.iota({2})])) =~ ~r/in 0 launches$/
  end

  @tag :tmp_dir
  test "the trace has a complete event for each launch", %{tmp_dir: folder} do
    path = Path.join(folder, "trace.json")
    profile = Rexla.profile(&looped/2, [Nx.tensor([0.0, 0.0]), 3], trace: path)
    %{"traceEvents" => events} = JSON.decode!(File.read!(path))
    launches = for %{"ph" => "X"} = it <- events, do: {it["args"]["kernel"], it["ts"], it["dur"]}
    assert launches == profile.spans
    assert Enum.count(events, &(&1["name"] == "routine: scan")) == 3
  end

  @tag :donation
  test "an argument that is marked for donation is kept" do
    x = Nx.iota({3})
    Rexla.profile(&Nx.add(&1, 1), [Nx.donatable(x)])
    assert Nx.to_list(x) == [0, 1, 2]
  end

  test "a jitted or compiled function is taken with its own options, and is not traced again" do
    {x, test} = {Nx.iota({8, 8}, type: :f32, backend: Nx.BinaryBackend), self()}
    fun = fn x -> tap(hooked(x), fn _ -> send(test, :traced) end) end
    opts = [client: :host, hooks: %{seen: fn _ -> send(test, :seen) end}]

    for wrapped <- [Rexla.jit(fun, opts), Nx.Defn.jit(fun, opts), Rexla.compile(fun, [x], opts)] do
      profile = Rexla.profile(wrapped, [x], runs: 1)
      assert {profile.client.name, length(profile.kernels)} == {:host, 2}
    end

    assert Process.info(self(), :messages) == {:messages, [:traced | List.duplicate(:seen, 6)]}
    expected = Rexla.explain(fun, [x], opts)
    assert Rexla.explain(Rexla.jit(fun, opts), [x]) == expected
    assert Rexla.explain(Rexla.compile(fun, [x], opts), [Nx.to_template(x)]) == expected
    assert Rexla.explain(Rexla.jit(fun, opts), [x], hooks: %{}).launches == 1
    assert Rexla.cached?(Rexla.jit(fun, opts), [x])
  end

  test "a compiled function refuses other arguments and options, and runs as before afterwards" do
    compiled = Rexla.compile(&Nx.negate/1, [Nx.template({2}, :s32)])

    assert_raise ArgumentError, ~r/not compatible/, fn ->
      Rexla.explain(compiled, [Nx.iota({3})])
    end

    assert Nx.to_list(compiled.(Nx.iota({2}))) == [0, -1]

    assert_raise ArgumentError, ~r/keeps the options/, fn ->
      Rexla.profile(compiled, [Nx.iota({2})], client: :host)
    end

    evaluated = Nx.Defn.compile(&Nx.negate/1, [1], compiler: Nx.Defn.Evaluator)
    assert_raise ArgumentError, ~r/another compiler/, fn -> Rexla.profile(evaluated, [1]) end
  end

  test "wrong options are refused" do
    assert_raise ArgumentError, ~r/:runs/, fn -> Rexla.profile(& &1, [1], runs: 0) end
    assert_raise ArgumentError, ~r/:trace/, fn -> Rexla.profile(& &1, [1], trace: true) end
  end
end
