defmodule Rexla.OptionsTest do
  # These tests read the log, the telemetry events and the peak memory of the whole VM.
  use Rexla.Case, async: false
  import ExUnit.CaptureLog
  alias Rexla.Client

  # A function that has not been compiled before.
  defp fresh do
    ref = make_ref()
    fn a -> if ref, do: Nx.negate(a) end
  end

  def forward(_event, measurements, metadata, test), do: send(test, {measurements, metadata})

  defp watch_compilations do
    :telemetry.attach(__MODULE__, [:rexla, :compilation], &__MODULE__.forward/4, self())
    on_exit(fn -> :telemetry.detach(__MODULE__) end)
  end

  test "wrong values are refused with the right ones, and foreign options pass" do
    for {option, wanted} <- [
          {[precision: :hihgest], ":precision to be one of :default, :high, :highest"},
          {[lazy_transfers: true], ":lazy_transfers to be one of :opt_in, :never, :always"},
          {[debug: :yes], ":debug to be one of false, true"},
          {[cache: :disk], ":cache to be true, false or a path"},
          {[hooks: %{a: &max/2}], ":hooks to be a map from names to functions of one argument"},
          {[client: :gpu], ":host"}
        ] do
      error = assert_raise ArgumentError, fn -> Rexla.jit_apply(& &1, [1], option) end
      assert error.message =~ wanted
    end

    assert_raise ArgumentError, ~r/:capability to be a version/, fn ->
      Rexla.to_ptx(& &1, [1], capability: 80)
    end

    assert_close(Rexla.jit_apply(& &1, [1], batch_keys: [:a], num_replicas: 1), plain(1))
  end

  test "only precision: :highest forbids TF32" do
    for {precision, attribute} <- [default: :default, high: :default, highest: :highest] do
      {[{statements, _}], _} =
        Rexla.Jit.trace(&Nx.dot(&1, &1), [plain([1.0])], precision: precision)

      assert {:dot, _, attributes, _} = List.last(statements)
      assert attributes[:precision] == attribute
    end
  end

  test "eager products follow the default precision" do
    a = Nx.tensor([1.0, 2.0])
    Nx.dot(a, a)
    watch_compilations()
    Nx.Defn.default_options(precision: :highest)
    assert Nx.to_number(Nx.dot(a, a)) == 5.0
    assert_received {_, %{key: :dot}}
  end

  test "a compilation emits one telemetry event, and a cache hit none" do
    watch_compilations()
    fun = fresh()
    for _ <- 1..2, do: Rexla.jit_apply(fun, [plain([1])])
    assert_received {%{eval_time: eval, compile_time: compile, total_time: total}, %{key: ^fun}}
    assert compile > 0 and total == eval + compile
    refute_received {_, %{key: _}}
  end

  test "cache: false compiles each time and keeps nothing" do
    watch_compilations()
    fun = fresh()

    for _ <- 1..2 do
      assert_close(Rexla.jit_apply(fun, [plain([1])], cache: false), plain([-1]))
      assert_received {_, %{key: ^fun}}
    end

    refute Rexla.cached?(fun, [plain([1])])
  end

  @tag :tmp_dir
  test "one cache path never gives the code of another function", %{tmp_dir: folder} do
    opts = [cache: Path.join(folder, "cache")]
    assert_close(Rexla.jit_apply(&Nx.add(&1, 417), [plain([1, 2])], opts), plain([418, 419]))

    assert_close(
      Rexla.jit_apply(&Nx.subtract(&1, 417), [plain([1, 2])], opts),
      plain([-416, -415])
    )

    if Client.fetch!().platform == :cuda, do: assert(File.ls!(folder) == ["cache"])
  end

  test "debug logs misses, hits and runs" do
    fun = fresh()
    run = fn opts -> capture_log(fn -> Rexla.jit_apply(fun, [1], opts) end) end
    assert run.(debug: true) =~ ~r/cache miss, traced in [\d.]+ \S?s.*execution in [\d.]+ \S?s/su
    assert run.(debug: true) =~ ~r/cache hit.*execution in/s
    assert run.([]) == ""
  end

  test "lazy transfers keep only the weights in use on the device" do
    weights = List.to_tuple(for n <- 1..16, do: sample({64, 64}, :s32, n))
    fun = fn a, weights -> weights |> Tuple.to_list() |> Enum.reduce(a, &Nx.dot(&2, &1)) end
    client = Client.fetch!()

    [{all, all_bytes}, {lazy, lazy_bytes}] =
      for mode <- [:never, :always] do
        Enum.each(Process.list(), &:erlang.garbage_collect/1)
        Client.reset_peak_memory(client)
        %{allocated: before} = Client.get_memory_statistics(client)
        result = Rexla.jit_apply(fun, [sample({64}, :s32), weights], lazy_transfers: mode)
        {Nx.to_list(result), Client.get_memory_statistics(client).peak - before}
      end

    assert lazy == all
    assert all_bytes >= 15 * 64 * 64 * 4 and lazy_bytes <= 3 * 64 * 64 * 4
  end

  test "lazy arguments reach loops and branches, and an unused one is not read" do
    args = [plain([1, 2]), plain([10, 20]), Nx.template({2}, :s32), 3]

    assert_close(
      Rexla.jit_apply(&__MODULE__.Loop.run/4, args, lazy_transfers: :always),
      plain([18, 36])
    )
  end

  defmodule Loop do
    import Nx.Defn

    defn run(a, b, _unused, n) do
      {sum, _, _} = while({sum = Nx.broadcast(0, a), a, n}, n > 0, do: {sum + a, a, n - 1})
      if Nx.any(sum), do: 2 * b - sum + a, else: b
    end
  end
end
