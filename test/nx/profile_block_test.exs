defmodule Rexla.ProfileBlockTest do
  # A block records the whole VM.
  use Rexla.Case, async: false

  defp runs(profile), do: Map.new(profile.kernels, &{&1.ops, &1.runs})
  defp x, do: Nx.backend_copy(plain([1.0, 2.0, 3.0]), Rexla.Backend)
  defp timed?, do: with(it <- executable(), do: Rexla.Recording.timed(it) != it)
  defp executable, do: Rexla.Executable.compile([{[{:parameter, [], [], {{:u, 8}, {}}}], [0]}])

  @tag :tmp_dir
  test "eager ops, compiled functions, tasks and servings are all counted", %{tmp_dir: folder} do
    serving = Nx.Serving.jit(&Nx.tanh/1, compiler: Rexla)
    start_supervised!({Nx.Serving, serving: serving, name: __MODULE__, batch_timeout: 0})
    {x, path} = {x(), Path.join(folder, "trace.json")}
    batch = Nx.Batch.stack([plain([1.0])])

    block = fn ->
      Nx.Serving.batched_run(__MODULE__, batch)
      1..3 |> Task.async_stream(fn _ -> Rexla.jit_apply(&Nx.sin/1, [x]) end) |> Stream.run()
      x |> Nx.sin() |> Nx.sum() |> Nx.to_number()
    end

    {result, profile} = Rexla.profile_block(block, trace: path)
    assert result == block.()
    assert %{["tanh"] => 1, ["sin"] => 4, ["sum"] => 1} = runs(profile)
    assert profile.spans == List.keysort(profile.spans, 1)
    assert Enum.all?(profile.spans, fn {_, start, _} -> start > 0 and start < profile.time end)

    assert Enum.frequencies_by(profile.spans, &elem(&1, 0)) ==
             Map.new(profile.kernels, &{&1.position, &1.runs})

    %{"traceEvents" => events} = JSON.decode!(File.read!(path))
    threads = for %{"name" => "map: sin", "tid" => thread} <- events, do: thread
    assert length(Enum.uniq(threads)) == 4
    assert Enum.any?(events, &(&1["args"]["name"] == inspect(self())))
  end

  test "the evaluator's reduction with an elementwise function is not run for each element" do
    x = Nx.iota({40, 40}, backend: Rexla.Backend)

    for reducer <- [&Nx.max/2, &Nx.select(Nx.greater(&1, &2), &1, Nx.add(&2, 0.0))] do
      pool = Nx.Defn.jit(&Nx.window_reduce(&1, 0.0, {2, 2}, reducer), compiler: Nx.Defn.Evaluator)
      {pooled, profile} = Rexla.profile_block(fn -> pool.(x) end)
      assert Nx.to_list(pooled) == Nx.to_list(Nx.as_type(x[[1..-1//1, 1..-1//1]], :f32))
      assert Enum.sum_by(profile.kernels, & &1.runs) < 40
    end
  end

  @tag :cuda
  test "each kernel has its device" do
    on = &Rexla.jit_apply(fn x -> Nx.exp(x) end, [plain([1.0])], client: &1)
    {_, profile} = Rexla.profile_block(fn -> Enum.map([:host, :cuda, :cuda], on) end)
    assert Map.new(profile.kernels, &{&1.client.name, &1.runs}) == %{host: 1, cuda: 2}
    assert to_string(profile) =~ "host:0 map: exp" and to_string(profile) =~ "cuda:0 map: exp"
  end

  test "blocks nest, and a profile of a function inside one is counted by both" do
    x = x()

    {{function, inner}, outer} =
      Rexla.profile_block(fn ->
        Nx.sum(x)
        Rexla.profile_block(fn -> Rexla.profile(&Nx.cos/1, [x], runs: 2) end)
      end)

    assert runs(function) == %{["cos"] => 1}
    assert runs(inner) == %{["cos"] => 3}
    assert runs(outer) == %{["cos"] => 3, ["sum"] => 1}
  end

  test "the launches of a run that was killed are counted" do
    test = self()
    hooks = %{wait: fn _ -> send(test, :waiting) && Process.sleep(:infinity) end}
    fun = &Nx.sin(Nx.Defn.Kernel.hook(Nx.exp(&1), :wait))

    {_, profile} =
      Rexla.profile_block(fn ->
        pid = spawn(fn -> Rexla.jit_apply(fun, [x()], hooks: hooks) end)
        assert_receive :waiting
        Process.exit(pid, :kill)
      end)

    assert runs(profile) == %{["exp"] => 1}
  end

  test "recording ends when the block returns, raises or is killed" do
    assert {true, %{kernels: [], spans: []} = empty} = Rexla.profile_block(&timed?/0)
    assert inspect(empty) =~ "in 0 launches"
    refute timed?()

    assert_raise RuntimeError, "stop", fn -> Rexla.profile_block(fn -> raise "stop" end) end
    refute timed?()

    test = self()
    block = fn -> send(test, :open) && Process.sleep(:infinity) end
    {pid, monitor} = spawn_monitor(fn -> Rexla.profile_block(block) end)
    assert_receive :open
    assert timed?()
    Process.exit(pid, :kill)
    assert_receive {:DOWN, ^monitor, _, _, :killed}
    refute timed?()
    assert Nx.to_number(Nx.sum(x())) == 6.0
  end

  test "wrong arguments are refused before the block runs" do
    block = fn -> flunk("it ran") end
    assert_raise ArgumentError, ~r/no arguments/, fn -> Rexla.profile_block(& &1) end
    assert_raise ArgumentError, ~r/:runs/, fn -> Rexla.profile_block(block, runs: 2) end
    assert_raise ArgumentError, ~r/:trace/, fn -> Rexla.profile_block(block, trace: 1) end
    assert_raise File.Error, fn -> Rexla.profile_block(block, trace: "no/such/folder.json") end
  end
end
