Code.require_file("support.exs", __DIR__)

defmodule Rexla.CustomCall.RunTest do
  # A changed file evicts every traced function, which other tests count.
  use Rexla.Case, async: false
  import Nx.Defn
  import Rexla.CustomKernels

  @moduletag :cc
  @x [1.0, 2.0, 3.0]
  @after_compile __MODULE__

  # For the peer, which runs this module's functions.
  def __after_compile__(_env, bytecode), do: :persistent_term.put(__MODULE__, bytecode)

  setup_all do: %{library: build_library()}

  defp values(tensor), do: Nx.to_flat_list(tensor)
  defp custom(explanation), do: Enum.filter(explanation.kernels, &(&1.skeleton == "custom"))

  test "the code runs eagerly, jitted and under the evaluator", %{library: library} do
    fun = &Nx.add(scale(library, Nx.negate(&1), 10, 2), 1)
    assert_gives(fun, [plain(@x)], plain([-9.0, -19.0, -29.0]))
    evaluated = Nx.Defn.jit_apply(fun, [Nx.tensor(@x)], compiler: Nx.Defn.Evaluator)
    assert values(evaluated) == [-9, -19, -29]
    assert values(reference(fun, [plain(@x)])) == [-1, -3, -5]
  end

  test "the check for NaN sees what the code makes", %{library: library} do
    overflow = Rexla.jit(&scale(library, &1, 1.0e38, 2), checks: [:nan])
    assert values(overflow.(plain([0.0]))) == [0.0]
    assert_raise Rexla.CheckError, ~r/custom_call/, fn -> overflow.(plain([0.0, 9.0])) end
  end

  test "several results, scratch memory and zeros, call after call", %{library: library} do
    for seed <- 1..4, do: assert_agrees(&tally(library, &1), [sample({70}, :s32, seed)])
    assert_agrees(&elem(tally(library, &1), 1), [sample({}, :s32)])
  end

  test "parameters of any size go in any order, and operands are converted", %{library: library} do
    line = <<0.5::float-64-native, 2 ** 40::64-native>>
    parameters = [s8: -3, result: 0, bytes: line, operand: 0]
    fields = [entry: "reordered", parameters: parameters, operand_element_types: [{:f, 64}]]
    fun = &block(library, fields, [&1], fn x -> Nx.as_type(x, :f64) end)
    assert_gives(fun, [plain(8, :u8)], plain(2 ** 40 + 1, :f64))
  end

  defn grow(x, opts \\ []) do
    {x, _} =
      while {x, i = 0}, i < 5 do
        {if(Nx.sum(x) < 100, do: opts[:step].(x), else: x + 1), i + 1}
      end

    x
  end

  test "in loops, branches and reductions", %{library: library} do
    fun = &grow(&1, step: fn x -> scale(library, x, 3, 0) end)
    assert values(Rexla.jit_apply(fun, [plain(@x)])) == [29, 56, 83]

    fun = &grow(&1, step: fn x -> then(tally(library, x), fn {a, b} -> Nx.add(a, b) end) end)
    assert values(Rexla.jit_apply(fun, [plain([1, 2])])) == [94, 102]

    fold = &Nx.reduce(&1, 0.0, fn x, sum -> Nx.add(scale(library, sum, 10, 0), x) end)
    assert Nx.to_number(Rexla.jit_apply(fold, [plain(@x)])) == 123
  end

  test "the code gives the value, and the default body the gradient", %{library: library} do
    fun = fn x -> Nx.Defn.value_and_grad(x, &Nx.sum(Nx.pow(scale(library, &1, 10, 2), 2))) end
    {value, gradient} = Rexla.jit_apply(fun, [plain(@x)])
    assert {Nx.to_number(value), values(gradient)} == {1400, [40, 80, 120]}
  end

  defn thrice(x, opts \\ []) do
    {x, _} = while({x, i = 0}, i < 3, do: {Nx.sin(opts[:step].(x)), i + 1})
    Nx.sum(x)
  end

  test "the gradient of a loop goes through the default body", %{library: library} do
    gradient = fn step ->
      Rexla.jit_apply(&Nx.Defn.grad(&1, fn x -> thrice(x, step: step) end), [plain(@x)])
    end

    assert_close(gradient.(&scale(library, &1, 2, 2)), gradient.(&Nx.multiply(&1, 2)))
  end

  test "vectorized operands run the default body, unless the evaluator has devectorized them", %{
    library: library
  } do
    rows = Nx.vectorize(plain([@x, @x]), :row)

    {fun, times} =
      {&scale(library, &1, 10, 2), &reference(fn x -> Nx.multiply(x, &1) end, [rows])}

    assert_gives(fun, [rows], times.(2))
    args = [Nx.backend_copy(rows, Rexla.Backend)]
    assert_close(Nx.Defn.jit_apply(fun, args, compiler: Nx.Defn.Evaluator), times.(10))
  end

  test "equal calls merge, unused ones go, and reports name the entry", %{library: library} do
    fun = fn x ->
      {_unused, _} = tally(library, x)
      Nx.add(scale(library, x, 10, 2), scale(library, x, 10, 2))
    end

    explanation = Rexla.explain(fun, [plain(@x)])
    assert [%{ops: ["scale"], launches: 1, bytes_written: 12}] = custom(explanation)
    assert [%{ops: ["scale"]}] = custom(Rexla.profile(fun, [plain(@x)]))

    explanation = Rexla.explain(&tally(library, &1), [sample({1000}, :s32)])
    assert to_string(explanation) =~ "tally"
    assert explanation.peak_bytes >= 3 * 4000
  end

  test "on a mesh each device runs the code on the whole operands", %{library: library} do
    {mesh, opts} = {%Nx.Mesh{name: "pair", shape: {2}}, input_shardings: [%{0 => [0]}]}

    fun =
      &(library |> tally(Nx.negate(&1)) |> then(fn {twice, total} -> Nx.add(twice, total) end))

    sharded =
      Rexla.shard_jit(fun, mesh, [client: mesh_client(), output_shardings: %{0 => [0]}] ++ opts)

    shards = [[plain([1, 2])], [plain([3, 4])]]
    assert Enum.map(sharded.(shards), &values/1) == [[-12, -14], [-16, -18]]
    assert [%{ops: ["tally"], bytes_read: 16}] = custom(Rexla.explain(sharded, shards))
  end

  test "to_ptx shows the default body", %{library: library} do
    assert Rexla.to_ptx(&scale(library, &1, 10, 2), [plain(@x)]) ==
             Rexla.to_ptx(&Nx.multiply(&1, 2), [plain(@x)])
  end

  test "a library that is overwritten is loaded anew, even within the second" do
    [path | _] = libraries = for bias <- 0..2, do: build_library(["-DBIAS=#{bias}"])
    [zero, one, two] = Enum.map(libraries, &File.read!/1)
    jitted = Rexla.jit(&scale(path, &1, 1, 0), client: :host)
    x = Nx.tensor([0.0], backend: {Rexla.Backend, client: :host})

    for {code, bias} <- [{zero, 0}, {one, 1}, {two, 2}, {one, 1}] do
      File.write!(path, code)
      assert {values(jitted.(x)), values(scale(path, x, 1, 0))} == {[bias], [bias]}
    end

    File.rm!(path)
    assert_raise ArgumentError, ~r/cannot read .*kernels.so: no such file/, fn -> jitted.(x) end
  end

  test "a host function never runs on a scheduler, however quick it was", %{library: library} do
    on_host = &Rexla.jit_apply(&1, [plain([0.0])], client: :host)

    for _ <- 1..5 do
      fun = &block(library, [entry: "thread_name"], [&1], fn x -> x end)
      assert_raise Rexla.Error, ~r/thread_name returned 1: rexla/, fn -> on_host.(fun) end
    end
  end

  @tag :distributed
  test "another node runs the default body", %{library: library} do
    cookie = Base.encode16(:rand.bytes(16))

    peer =
      Rexla.Peer.start_link(:custom, cookie, [{__MODULE__, :persistent_term.get(__MODULE__)}])

    default = fn x -> Nx.runtime_call(x, x, [], fn x, _ -> Nx.multiply(x, 2) end) end
    fun = &block(library, [entry: "scale", parameters: [s32: 3, f32: 10]], [&1], default)

    compiled = Rexla.compile(fun, [Nx.template({3}, :f32)], client: :host)
    assert values(compiled.(plain(@x))) == [10, 20, 30]
    x = plain(@x)
    assert Rexla.Peer.on(peer, fn -> values(compiled.(x)) end) == [2, 4, 6]
  end

  describe "on CUDA" do
    @describetag :cuda

    defp mirror(x, bytes) do
      shape = [grid: {2, 3, 2}, block: {4, 2, 2}, shared_bytes: bytes]
      block(nil, [entry: "mirror", parameters: [s32: div(bytes, 4)]] ++ shape, [x], & &1)
    end

    @tag :every_profile
    test "three dimensions, and shared memory up to the card's limit" do
      x = sample({12, 16}, :s32)
      error = assert_raise ArgumentError, fn -> Rexla.jit_apply(&mirror(&1, 2 ** 20), [x]) end

      [_, most] =
        Regex.run(~r/asks for 1048576 bytes of shared memory .* has (\d+)$/, error.message)

      for bytes <- [String.to_integer(most), 64, String.to_integer(most) - 4],
          do: assert_gives(&mirror(&1, bytes), [x], reference(&Nx.reverse(&1, axes: [1]), [x]))
    end

    test "a PTX file that is overwritten is loaded anew, with a cache file too" do
      [path, cache] = Enum.map(~w(k.ptx cache), &Path.join(folder(), &1))
      jitted = Rexla.jit(&scale(nil, &1, 10, 0, ptx: {:file, path}), cache: cache)

      for {op, expected} <- [{"mul", [10, 20, 30]}, {"add", [11, 12, 13]}] do
        File.write!(path, String.replace(ptx(), "mul.f32", "#{op}.f32"))
        assert values(jitted.(plain(@x))) == expected
      end
    end

    @tag :every_profile
    test "a cubin runs, and a damaged one is refused" do
      cache = Path.join(folder(), "cache")
      Rexla.compile(&scale(nil, &1, 10, 0), [plain(@x)], cache: cache)

      <<"REXLA\0", 1::16-little, _::binary-32, size::64-little, _::binary-32,
        cubin::binary-size(size)>> = File.read!(cache)

      run = &Rexla.jit_apply(fn x -> scale(nil, x, 10, 0, [ptx: nil] ++ &1) end, [plain(@x)])

      assert values(run.(cubin: cubin)) == [10, 20, 30]
      assert_raise ArgumentError, ~r/cut short/, fn -> run.(cubin: binary_part(cubin, 0, 200)) end

      assert_raise ArgumentError, ~r/not an entry point of its cubin/, fn ->
        run.(cubin: cubin, entry: "no")
      end
    end
  end
end
