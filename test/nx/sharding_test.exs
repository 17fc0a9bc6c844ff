Code.require_file("../core/support.exs", __DIR__)

defmodule Rexla.ShardingTest do
  # It configures a client, and reads the allocator's totals.
  use Rexla.Case, async: false

  import Nx.Defn, only: [defnp: 2]
  import Rexla.CoreSupport, only: [eventually: 1, settled: 1]
  alias Nx.Defn.Composite
  alias Rexla.{Client, Sharding}

  @compile {:no_warn_undefined, {Nx, :donatable, 1}}
  doctest Rexla.Sharding

  @pair %Nx.Mesh{name: "pair", shape: {2}}
  @line %Nx.Mesh{name: "line", shape: {4}}
  @grid %Nx.Mesh{name: "grid", shape: {2, 2}}
  @rows %{0 => [0]}
  @columns %{1 => [0]}

  setup do
    Process.put(:client, mesh_client())
    :ok
  end

  defp shard_jit(fun, mesh, shardings, opts \\ []) do
    opts = [input_shardings: shardings, client: Process.get(:client), precision: :highest] ++ opts
    Rexla.shard_jit(fun, mesh, opts)
  end

  defp split(args, mesh, shardings) do
    args
    |> Enum.zip_with(shardings, &Sharding.split(&1, mesh, &2, client: Process.get(:client)))
    |> Enum.zip_with(& &1)
  end

  # Checks the result against one device's, and returns the explanation.
  defp agree(fun, args, mesh, shardings, opts \\ []) do
    {sharded, shards} = {shard_jit(fun, mesh, shardings, opts), split(args, mesh, shardings)}
    explanation = Rexla.explain(sharded, shards)
    joined = Sharding.join(sharded.(shards), mesh, explanation.output_shardings)
    assert_close(joined, Rexla.jit_apply(fun, args, client: :host))
    explanation
  end

  defp transfers(explanation), do: Enum.map(explanation.transfers, &{&1.collective, &1.bytes})

  describe "results" do
    test "are each device's shards, on that device" do
      centre = shard_jit(&Nx.subtract(&1, Nx.mean(&1)), @pair, [@rows])
      results = centre.([[plain([1, 2])], [plain([3, 6])]])
      assert Enum.map(results, &Nx.to_list/1) == [[-2.0, -1.0], [0.0, 3.0]]
      assert Enum.map(results, & &1.data.buffer.device_id) == [0, 1]
    end

    test "come through Nx.Defn.shard_jit, from any first device" do
      opts = [
        compiler: Rexla,
        client: Process.get(:client),
        device_id: 2,
        input_shardings: [@rows]
      ]

      results = Nx.Defn.shard_jit(&Nx.sum/1, @pair, opts).([[plain([1, 2])], [plain([3, 6])]])
      assert Enum.map(results, &{Nx.to_number(&1), elem(device(&1), 1)}) == [{12, 2}, {12, 3}]
    end

    test "follow numbered, negative and named axes, and the order of the mesh's" do
      x = Nx.rename(sample({4, 8}, :s32), [:batch, :features])

      for sharding <- [%{batch: [1], features: [0]}, %{-1 => [1, 0]}, %{0 => [0, 1], 1 => []}] do
        assert %{transfers: []} = agree(&Nx.transpose(Nx.negate(&1)), [x], @grid, [sharding])
      end

      shards = Sharding.split(Nx.iota({4}), @grid, %{0 => [1, 0]}, client: Process.get(:client))
      assert Enum.map(shards, &Nx.to_list/1) == [[0], [2], [1], [3]]
    end

    test "keep their cuts through a window, and lose those that would be uneven" do
      pool = fn padding -> &Nx.window_sum(&1, {2, 2}, padding: padding) end
      {x, sharding} = {sample({2, 4}, :s32), %{0 => [0], 1 => [1]}}
      assert agree(pool.(:same), [x], @grid, [sharding]).output_shardings == sharding
      assert agree(pool.(:valid), [x], @grid, [sharding]).output_shardings == %{}
    end

    test "take the shardings that are asked for" do
      fun = &%{same: &1, whole: Nx.negate(&1), moved: Nx.abs(&1)}
      asked = %{whole: %{}, moved: @columns}
      explanation = agree(fun, [sample({4, 8}, :f32)], @line, [@rows], output_shardings: asked)
      assert explanation.output_shardings == Map.put(asked, :same, @rows)
      assert Enum.sort(transfers(explanation)) == [{"all-gather", 96}, {"all-to-all", 24}]
    end

    test "of containers follow nested shardings" do
      params = %{"w" => sample({4, 6}, :f32), "b" => sample({6}, :f32)}
      fun = fn {x, scale}, p -> x |> Nx.dot(p["w"]) |> Nx.add(p["b"]) |> Nx.multiply(scale) end
      args = [{sample({2, 4}, :f32), 2}, params]

      for sharding <- [
            %{"w" => %{1 => [1]}},
            %{-1 => [1]},
            Composite.traverse(params, &if(Nx.rank(&1) == 2, do: %{1 => [1]}))
          ] do
        explanation = agree(fun, args, @grid, [{@rows, nil}, sharding])

        assert {explanation.transfers, explanation.output_shardings} ==
                 {[], %{0 => [0], 1 => [1]}}
      end
    end

    test "of vectorized tensors may be cut along any axis" do
      x = Nx.vectorize(sample({4, 2, 6}, :s32), :item)
      explanation = agree(&Nx.sum(&1, axes: [0]), [x], @grid, [%{:item => [0], 1 => [1]}])
      assert explanation.output_shardings == %{:item => [0], 0 => [1]}
    end

    test "use captured tensors and options, and leave unused arguments alone" do
      table = Nx.backend_copy(sample({4}, :s32), {Rexla.Backend, client: :host})
      captured = Nx.backend_copy(table, Nx.Defn.Expr)
      fun = fn x, _unused, opts -> x |> Nx.add(captured) |> Nx.multiply(opts[:by]) end
      args = for at <- 0..1, do: [plain([at, at]), plain(0), [by: 2]]
      results = shard_jit(fun, @pair, [@rows, %{}]).(args)
      expected = table |> Nx.add(plain([0, 0, 1, 1])) |> Nx.multiply(2)
      assert_close(Sharding.join(results, @pair, @rows), expected)
    end

    @tag :donation
    test "consume what is donated on its own device, after the others have copied it" do
      [[top], [bottom]] = split([plain([1, 2, 3, 4])], @pair, [@rows])
      [[shared], _] = split([plain([10, 20])], @pair, [%{}])
      fun = shard_jit(&{Nx.negate(&1), Nx.put_slice(&2, [0], plain([7]))}, @pair, [@rows, %{}])
      results = fun.(for x <- [top, bottom], do: [Nx.donatable(x), Nx.donatable(shared)])

      values = for {x, put} <- results, do: Nx.to_list(x) ++ Nx.to_list(put)
      assert values == [[-1, -2, 7, 20], [-3, -4, 7, 20]]

      for donated <- [top, bottom, shared],
          do: assert_raise(ArgumentError, ~r/deallocated|donated/, fn -> Nx.to_list(donated) end)
    end

    test "of narrow floats are rounded once" do
      total = shard_jit(&Nx.sum/1, @pair, [@rows])
      shards = [[plain([40_000, 40_000, 1], :f16)], [plain([-40_000, -40_000, 0], :f16)]]
      assert Enum.map(total.(shards), &Nx.to_number/1) == [1.0, 1.0]
    end

    test "are added in the order of the devices, on each of them" do
      shards = for x <- [1.0e8, 1.0, -1.0e8, 3.0], do: [plain([List.duplicate(x, 50)])]
      totals = shard_jit(&Nx.sum(&1, axes: [0]), @line, [@rows]).(shards)
      assert Enum.flat_map(totals, &Nx.to_list/1) == List.duplicate(0.0, 200)
    end

    test "of every type cross between devices" do
      for type <- [:u2, :s4, :f8, :f8_e4m3fn, :c64, :c128] ++ integer_types() ++ float_types() do
        x = Nx.iota({4, 2}, type: type, axis: 1, backend: Nx.BinaryBackend)
        agree(&Nx.reverse/1, [x], @grid, [%{0 => [0], 1 => [1]}])
      end
    end
  end

  describe "transfers" do
    test "are none for ops that keep to each row" do
      x = sample({8, 6, 6, 2}, :f32)
      pool = &Nx.window_max(&1, {1, 3, 3, 1}, strides: [1, 2, 2, 1], padding: :same)

      for fun <- [
            &Nx.sort(&1, axis: 1),
            &Nx.top_k(&1, k: 1),
            &Nx.argmax(&1, axis: 2),
            &Nx.cumulative_sum(&1, axis: 1),
            &Nx.reshape(&1, {:auto, 2}),
            &Nx.concatenate([&1, &1[[.., 1..2]]], axis: 1),
            &Nx.take_along_axis(&1, Nx.argsort(&1, axis: 2), axis: 2),
            &Nx.conv(&1, Nx.iota({6, 1, 2, 2}, type: :f32), feature_group_size: 6),
            &Nx.add(&1, Nx.iota(Nx.shape(&1))),
            &Nx.Defn.grad(&1, fn x -> Nx.sum(Nx.pow(pool.(x), 2)) end),
            &Nx.Defn.grad(&1, fn x -> x |> Nx.top_k(k: 1) |> elem(0) |> Nx.pow(2) |> Nx.sum() end),
            &Nx.Defn.grad(&1, fn x ->
              x |> Nx.take(Nx.iota({3}), axis: 2) |> Nx.pow(2) |> Nx.sum()
            end),
            &(&1 |> Nx.vectorize(:row) |> then(fn x -> x[Nx.argmax(Nx.sum(x, axes: [1, 2]))] end))
          ] do
        assert transfers(agree(fun, [x], @line, [@rows])) == [], inspect(fun)
      end
    end

    test "are one all-reduce for a pair of layers that are cut by columns and by rows" do
      args = [sample({2, 16}, :f32), sample({16, 64}, :f32), sample({64, 16}, :f32)]
      fun = &(&1 |> Nx.dot(&2) |> Nx.max(0) |> Nx.dot(&3))
      explanation = agree(fun, args, @pair, [%{}, @columns, @rows])

      assert [%{collective: "all-reduce", axes: [0], bytes: 128, in_loop: false}] =
               explanation.transfers

      assert to_string(explanation) =~
               ~r/1 transfer of 128 B to each device.*all-reduce +0 +128 B +-/s

      assert Rexla.Kino.html(explanation) =~ "128 B from other devices"
    end

    test "leave the work shared after an op that cannot take the cut" do
      {x, w} = {sample({8, 8, 16}, :f32), sample({16, 16}, :f32)}

      for {before, collective} <- [
            {&Nx.concatenate([&1, Nx.negate(&1)]), "all-gather"},
            {&(&1 |> Nx.transpose(axes: [1, 0, 2]) |> Nx.reshape({:auto, 16})), "all-to-all"},
            {&Nx.cumulative_sum/1, "all-to-all"}
          ] do
        fun = &Nx.reduce_max(Nx.dot(before.(&1), &2))
        explanation = agree(fun, [x, w], @line, [@rows, %{}])

        assert Enum.dedup(Enum.map(explanation.transfers, & &1.collective)) == [
                 collective,
                 "all-reduce"
               ]

        [shared, whole] =
          for it <- [explanation, Rexla.explain(fun, [x, w])],
              do: Enum.sum_by(it.kernels, & &1.flops)

        assert shared < 0.3 * whole
      end
    end

    test "are none for random numbers, of which each device draws only its own" do
      noisy = fn x, key -> Nx.add(x, elem(Nx.Random.uniform(key, shape: x.shape), 0)) end

      explanation =
        agree(noisy, [sample({16, 256}, :f32), plain([0, 7], :u32)], @line, [@rows, %{}])

      assert explanation.transfers == []
      assert explanation.peak_bytes < 2 * 4 * 256 * 4
    end

    test "gather a bias, and not its broadcast" do
      {args, shardings} = {[sample({8}, :f32), sample({64, 8}, :f32)], [@rows, @rows]}
      explanation = agree(&Nx.add/2, args, @pair, shardings)

      assert {transfers(explanation), explanation.output_shardings} ==
               {[{"all-gather", 16}], @rows}
    end

    test "scatter the gradient of a weight that is cut" do
      fun = fn w, x -> Nx.subtract(w, Nx.Defn.grad(w, &Nx.sum(Nx.abs(Nx.dot(x, &1))))) end

      explanation =
        agree(fun, [sample({8, 4}, :f32), sample({64, 8}, :f32)], @line, [@rows, @rows])

      assert transfers(explanation) == [{"all-gather", 96}, {"reduce-scatter", 96}]
    end

    test "bring only the rows that are read from a table that is cut" do
      table = sample({400, 4}, :f32)

      for read <- [
            &Nx.take(&1, Nx.stack([&2, 999])),
            &Nx.slice_along_axis(&1, &2, 2),
            &Nx.add(&1[299..300], &2)
          ] do
        assert transfers(agree(read, [table, 99], @line, [@rows, %{}])) == [{"all-reduce", 96}]
      end

      write = &Nx.put_slice(&1, [&2, 0], Nx.iota({2, 4}))
      assert transfers(agree(write, [table, 99], @line, [@rows, %{}])) == []
    end

    test "of a sum of products are one, whatever else is added between them" do
      product = &Nx.dot(Nx.add(&1, &2), [0], &1, [0])
      fun = fn x, w -> Enum.reduce(1..5, w, &(&2 |> Nx.add(product.(x, &1)) |> Nx.add(w))) end
      explanation = agree(fun, [sample({8, 4}, :f32), sample({4, 4}, :f32)], @pair, [@rows, %{}])
      assert transfers(explanation) == [{"all-reduce", 64}]
    end

    defnp accumulate(x) do
      {_, _, total} =
        while {i = 0, x, total = Nx.broadcast(1.0, {4, 4})}, i < 20 do
          {i + 1, x, total + Nx.dot(x + i, [0], x, [0]) / 8}
        end

      total
    end

    test "of a sum over a loop follow the loop" do
      explanation = agree(&accumulate/1, [sample({8, 4}, :f32)], @pair, [@rows])
      assert [%{bytes: 64, in_loop: false}] = explanation.transfers
    end

    defnp halve(x) do
      while {n = 0, x}, Nx.sum(x * x) > 1 do
        {n + 1, if(Nx.reduce_max(x) > 1, do: x / 4, else: x / 2)}
      end
    end

    test "decide loops and branches for all devices" do
      explanation = agree(&halve/1, [sample({8}, :f32)], @line, [@rows])
      assert [%{in_loop: true}, %{in_loop: true}] = explanation.transfers
    end
  end

  describe "callbacks" do
    defnp(hooked(x), do: hook(x + 1, :seen) * 2)

    test "are called once, with whole tensors" do
      hooks = %{seen: &send(self(), Nx.to_list(&1))}
      results = shard_jit(&hooked/1, @pair, [@rows], hooks: hooks).([[plain([1])], [plain([2])]])
      assert Enum.map(results, &Nx.to_list/1) == [[4], [6]]
      assert_received [2, 3]
      refute_received _
    end

    test "give their results to every device" do
      reversed = fn x, _opts -> Nx.reverse(x) end

      agree(&Nx.add(&1, Nx.runtime_call(&1, &1, [], reversed)), [sample({8}, :s32)], @line, [
        @rows
      ])
    end
  end

  test "a function is compiled once for its mesh and shardings, and profiled on each device" do
    {fun, args} = {&Nx.cbrt/1, List.duplicate([sample({2, 2}, :f32)], 2)}
    refute Rexla.cached?(shard_jit(fun, @pair, [@rows]), args)

    assert [%{ops: ["cbrt"]} | _] =
             kernels = Rexla.profile(shard_jit(fun, @pair, [@rows]), args).kernels

    assert Enum.sum_by(kernels, & &1.runs) == 2
    assert Rexla.cached?(shard_jit(fun, @pair, [@rows]), args)
    refute Rexla.cached?(shard_jit(fun, @pair, [@columns]), args)
    assert [_] = Rexla.to_ptx(fun, args, mesh: @pair, input_shardings: [@rows])
  end

  describe "a run that ends early frees every device" do
    defnp spin(x, limit) do
      x = hook(x + 1, :started)
      while({i = 0, x, limit}, i < limit, do: {i + 1, x - Nx.mean(x), limit})
    end

    setup do
      client = Client.fetch!(Process.get(:client))
      {x, limit} = {Nx.iota({4, 512}, type: :f32, backend: Nx.BinaryBackend), plain(2)}
      # A cached function holds each device's position.
      shard_jit(&spin/2, @line, [@rows, %{}], hooks: %{started: & &1}).(
        List.duplicate([x, limit], 4)
      )

      %{client: client, x: x, before: settled(client)}
    end

    test "when its caller is killed", %{client: client, x: x, before: before} do
      test = self()

      spin =
        shard_jit(&spin/2, @line, [@rows, %{}],
          hooks: %{started: fn _ -> send(test, :started) end}
        )

      caller = spawn(fn -> spin.(List.duplicate([x, plain(2_000_000_000)], 4)) end)
      assert_receive :started

      assert eventually(fn ->
               Enum.all?(Client.get_memory_statistics(client).per_device, &(elem(&1, 1) > 8192))
             end)

      Process.exit(caller, :kill)
      assert eventually(fn -> settled(client) <= before end)
    end

    test "when a hook raises", %{client: client, x: x, before: before} do
      spin = shard_jit(&spin/2, @line, [@rows, %{}], hooks: %{started: fn _ -> raise "stop" end})
      assert_raise RuntimeError, "stop", fn -> spin.(List.duplicate([x, plain(2)], 4)) end
      assert eventually(fn -> settled(client) <= before end)
    end

    test "when replicas disagree on a loop", %{client: client, x: x, before: before} do
      spin = shard_jit(&spin/2, @line, [@rows, %{}], hooks: %{started: & &1})

      assert_raise ArgumentError, ~r/devices 0 and 2 of the mesh took different paths/, fn ->
        spin.(for limit <- [3, 3, 5, 3], do: [x, plain(limit)])
      end

      assert eventually(fn -> settled(client) <= before end)
    end
  end

  describe "errors" do
    test "name what is wrong with a sharding" do
      x = Nx.rename(sample({4, 2}, :s32), [:batch, nil])

      for {shardings, message} <- [
            {nil, "input_shardings are required for sharding"},
            {[@rows, @rows], "expected 1 input sharding configuration(s), got 2"},
            {[[0]], "in the sharding of argument 1, expected input sharding to be a map"},
            {[%{0 => 0}], "such as %{0 => [0]}, got: %{0 => 0}"},
            {[%{0 => [2]}], "axis 2 is not valid for mesh with 2 axes"},
            {[%{0 => [0], 1 => [0]}], "axis 0 was used twice in the same input sharding"},
            {[%{0 => [1, 1]}], "axis 1 was used twice"},
            {[%{-3 => [0]}], "given axis (-3) invalid for shape with rank 2"},
            {[%{depth: [0]}], "name :depth not found"},
            {[%{"batch" => [0]}], ~s("batch" is neither an axis nor its name)},
            {[%{0 => [0], batch: [1]}], "(index 0) was specified multiple times"}
          ] do
        call = fn -> shard_jit(& &1, @grid, shardings).(List.duplicate([x], 4)) end
        assert assert_raise(ArgumentError, call).message =~ message
      end

      for {sharding, message} <- [
            {%{b: @rows}, "the sharding of argument 1 has the key :b, which that lacks"},
            {%{a: {@rows}}, "the sharding of argument 1[:a] must be a map"},
            {@columns, "in the sharding of argument 1[:a][1], given axis (1) invalid"}
          ] do
        call = fn -> shard_jit(& &1, @pair, [sharding]).(List.duplicate([%{a: {x, 1}}], 2)) end
        assert assert_raise(ArgumentError, call).message =~ message
      end
    end

    test "name what is wrong with the mesh or the arguments" do
      {x, pair} = {plain([1, 2, 3]), shard_jit(& &1, @pair, [%{}])}
      freed = tap(Nx.backend_copy(x, Rexla.Backend), &Nx.backend_deallocate/1)

      nx_pair =
        Nx.Defn.shard_jit(& &1, @pair,
          compiler: Rexla,
          client: Process.get(:client),
          input_shardings: [%{}]
        )

      wide = Rexla.shard_jit(& &1, @pair, client: :host, input_shardings: [%{}])

      for {call, message} <- [
            {fn -> Rexla.shard_jit(& &1, {2}) end, "expected an Nx.Mesh whose :shape"},
            {fn -> Rexla.shard_jit(& &1, %{@pair | shape: {0}}) end, "positive integers"},
            {fn -> wide.([[x], [x]]) end, "set config :rexla, :clients, host: [device_count: 2]"},
            {fn -> pair.([[x]]) end, "expected a list of 2 lists of arguments"},
            {fn -> pair.([x, x]) end, "expected a list of 2 lists of arguments"},
            {fn -> pair.([[x], [x, x]]) end, "device 1 differ from those for device 0"},
            {fn -> pair.([[%{a: x}], [%{b: x}]]) end, "their structure"},
            {fn -> pair.([[x, [by: 2]], [x, [by: 3]]]) end, "their options"},
            {fn -> nx_pair.([[x], [x, x]]) end,
             "device 1 hold 2 tensors, and those for device 0 hold 1"},
            {fn -> shard_jit(& &1, @pair, [%{}], output_sharding: %{}).([[x], [x]]) end,
             "Did you mean output_shardings"},
            {fn -> pair.([[x], [Nx.as_type(x, :u32)]]) end,
             "argument 1 for device 1 is a u32[3]"},
            {fn -> pair.([[x], [freed]]) end, "argument 1 for device 1"},
            {fn -> shard_jit(& &1, @pair, [%{}], output_shardings: @rows).([[x], [x]]) end,
             "into 2 equal shards"},
            {fn -> split([x], @pair, [@rows]) end, "cannot cut axis 0 of a s32[3] tensor"},
            {fn -> Sharding.join([x], @pair, @rows) end, "expected a list of 2 shards"},
            {fn -> Rexla.jit_apply(& &1, [x], input_shardings: [%{}]) end,
             "no device mesh was provided"},
            {fn -> Rexla.jit_apply(& &1, [x], mesh: @pair) end, "Give Rexla.shard_jit/3 a mesh"},
            {fn -> Rexla.jit_apply(& &1, [x], num_partitions: 2) end,
             "Give Rexla.shard_jit/3 a mesh"}
          ] do
        assert assert_raise(ArgumentError, call).message =~ message
      end
    end
  end
end
