defmodule Rexla.DistributionTest do
  # The functions of this module run on the peers, which are given its bytecode. An async test
  # could start before that is stored.
  use Rexla.Case, async: false
  import Rexla.Peer, only: [on: 2]
  alias Rexla.Peer

  @moduletag :distributed
  @after_compile __MODULE__

  def __after_compile__(_env, bytecode), do: :persistent_term.put(__MODULE__, bytecode)

  setup_all do
    cookie = Base.encode16(:rand.bytes(16))
    [home, away] = for name <- [:home, :away], do: start(name, cookie)
    Peer.connect(away, home)
    %{home: home, away: away, cookie: cookie}
  end

  defp start(name, cookie),
    do: Peer.start_link(name, cookie, [{__MODULE__, :persistent_term.get(__MODULE__)}])

  # Makes a value on the peer, which holds it from then on.
  defp held(peer, make),
    do: on(peer, fn -> tap(make.(), &:persistent_term.put(make_ref(), &1)) end)

  defp local?(tensor), do: node(tensor.data.buffer.ref) == node()

  defp serve(peer, serving, opts) do
    on(peer, fn ->
      {:ok, pid} = Nx.Serving.start_link([serving: serving] ++ opts)
      Process.unlink(pid)
    end)
  end

  defp await_serving(name) do
    {ref, members} = :pg.monitor(Nx.Serving.PG, name)
    if members == [], do: assert_receive({^ref, :join, ^name, _}, 60_000)
  end

  test "another node's deferred tensor is computed there", %{home: home, away: away} do
    {_, deferred} =
      held(home, fn ->
        fun = &then(Nx.negate(&1), fn y -> {Nx.sum(y), y} end)
        Nx.Defn.jit_apply(fun, [Nx.iota({20_000})], compiler: Nx.Defn.Evaluator)
      end)

    assert deferred.data.buffer.deferred

    on(away, fn ->
      least =
        Nx.Defn.jit_apply(&Nx.reduce_min(Nx.add(&1, 1)), [deferred], compiler: Nx.Defn.Evaluator)

      assert {Nx.to_number(least), Nx.backend_deallocate(deferred)} == {-19_998, :ok}
    end)
  end

  test "another node's tensors work in eager ops and compiled functions", %{
    home: home,
    away: away
  } do
    {a, rows, small} =
      held(home, fn ->
        {Nx.tensor([3, 1, 2]), Nx.vectorize(Nx.iota({2, 2}), :row), Nx.s4([-8, 7, 1])}
      end)

    on(away, fn ->
      results = [
        Nx.add(a, a),
        Nx.subtract(Nx.tensor([1, 1, 1]), a),
        Nx.reshape(a, {1, 3}),
        Nx.cumulative_sum(a),
        Nx.reduce(a, 0, &Nx.max/2),
        Nx.negate(small),
        Nx.sum(rows),
        Rexla.jit_apply(&Nx.dot/2, [a, a]),
        Rexla.jit_apply(&Nx.sort/1, [a], lazy_transfers: :always)
      ]

      assert Enum.all?(results, &local?/1)

      assert Enum.map(results, &Nx.to_flat_list/1) ==
               [
                 [6, 2, 4],
                 [-2, 0, -1],
                 [3, 1, 2],
                 [3, 4, 6],
                 [3],
                 [-8, -7, -1],
                 [1, 5],
                 [14],
                 [1, 2, 3]
               ]
    end)
  end

  test "they can be read, inspected, copied, transferred and freed", %{home: home, away: away} do
    [a, b, c] = held(home, fn -> for n <- 1..3, do: Nx.u8([n, 0]) end)

    on(away, fn ->
      assert Nx.to_binary(a) == <<1, 0>>
      assert Nx.to_binary(a, limit: 1) == <<1>>
      assert inspect(a) =~ ~r/Rexla.Backend<\w+:0, home@127.0.0.1>\n  \[1, 0\]/
      assert local?(Nx.backend_copy(a, Rexla.Backend))
      moved = Nx.backend_transfer(b, Rexla.Backend)
      assert local?(moved) and Nx.to_list(moved) == [2, 0]
      assert Nx.backend_deallocate(c) == :ok
      assert Nx.backend_deallocate(c) == :already_deallocated
      assert_raise Rexla.Error, ~r/no longer has it.*deallocated/, fn -> Nx.add(c, 1) end
    end)

    assert on(home, fn -> Enum.map([a, b, c], &Nx.backend_deallocate/1) end) ==
             [:ok, :already_deallocated, :already_deallocated]
  end

  test "a tensor from a node's host stays on the host", %{home: home, away: away} do
    a = held(home, fn -> Nx.iota({2}, backend: {Rexla.Backend, client: :host}) end)
    assert on(away, fn -> device(Nx.negate(a)) end) == {:host, 0}
  end

  test "a tensor that its node has collected is refused", %{home: home, away: away} do
    a = on(home, fn -> Nx.iota({3}) end)

    # A process that is ending may hold it a moment longer.
    error =
      Enum.find_value(1..100, fn _ ->
        on(home, fn -> Enum.each(Process.list(), &:erlang.garbage_collect/1) end)
        on(away, fn -> try(do: Nx.negate(a) && nil, rescue: (error -> error)) end)
      end)

    assert %Rexla.Error{reason: :remote} = error
    assert error.message =~ ~r/node home@127.0.0.1, which no longer has it.*Nx.backend_copy/
    assert on(away, fn -> inspect(a) end) =~ "no longer has it"
    assert on(away, fn -> Nx.backend_deallocate(a) end) == :already_deallocated
  end

  test "functions run on another node, with its device and their hooks", %{home: home, away: away} do
    funs =
      held(home, fn ->
        weights = Nx.backend_copy(Nx.tensor([10, 20]), Nx.Defn.Expr)
        fun = &(&1 |> Nx.add(plain([1, 2])) |> Nx.Defn.Kernel.hook(:sum) |> Nx.multiply(weights))
        opts = [client: Rexla.Client.fetch!(), hooks: %{sum: &send(self(), Nx.to_list(&1))}]
        [Rexla.compile(fun, [Nx.template({2}, :s32)], opts), Rexla.jit(fun, opts)]
      end)

    on(away, fn ->
      for fun <- funs, n <- 1..2 do
        result = fun.(Nx.tensor([n, 0]))
        assert local?(result) and Nx.to_list(result) == [(n + 1) * 10, 40]
        assert_received [sum, 2] when sum == n + 1
      end
    end)
  end

  test "a distributed serving answers each caller", %{home: home, away: away} do
    serving =
      fn opts -> Rexla.jit(&Nx.multiply(&1, 2), opts) end
      |> Nx.Serving.new(compiler: Rexla)
      |> Nx.Serving.distributed_postprocessing(&Nx.backend_transfer/1)

    serve(home, serving, name: :doubler, batch_size: 4, batch_timeout: 5)

    on(away, fn ->
      await_serving(:doubler)
      call = &Nx.Serving.batched_run(:doubler, Nx.Batch.stack([Nx.tensor([&1, -&1])]))
      tasks = for n <- 1..8, do: Task.async(fn -> Nx.to_list(call.(n)) end)
      assert Task.await_many(tasks, :infinity) == for(n <- 1..8, do: [[2 * n, -2 * n]])
    end)
  end

  test "when a node goes away its tensors and servings fail, and its functions go on", context do
    %{away: away, cookie: cookie} = context
    doomed = start(:doomed, cookie)
    Process.unlink(doomed)
    Peer.connect(away, doomed)
    a = held(doomed, fn -> Nx.tensor([1, 2]) end)
    negate = on(doomed, fn -> Rexla.compile(&Nx.negate/1, [a]) end)
    serve(doomed, Nx.Serving.new(fn _ -> fn _batch -> System.halt() end end), name: :doomed)

    on(away, fn ->
      await_serving(:doomed)
      assert Nx.to_list(a) == [1, 2]
      assert {:noconnection, _} = catch_exit(Nx.Serving.batched_run(:doomed, Nx.Batch.stack([1])))

      for use <- [&Nx.to_binary/1, &Nx.negate/1, negate, &Nx.backend_deallocate/1] do
        error = assert_raise Rexla.Error, fn -> use.(a) end
        assert error.message =~ "node doomed@127.0.0.1, which cannot be reached"
      end

      assert Nx.to_list(negate.(Nx.tensor([3, 4]))) == [-3, -4]
    end)
  end
end
