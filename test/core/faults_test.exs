Code.require_file("support.exs", __DIR__)
Code.require_file("soak.exs", __DIR__)

defmodule Rexla.FaultsTest do
  # The soak reads the allocator's totals, so nothing else may run beside it.
  use ExUnit.Case, async: false
  import Rexla.CoreSupport
  alias Rexla.{Buffer, Client, Executable, Native}

  @text "graph main(%x: u8[1]) {\n%call = host_call %x id=0\nreturn %x\n}"
  @u8 {{:u, 8}, {1}}

  # For each NIF, arguments of the right kinds. `{:any, term}` marks one that junk may stand for.
  defp calls do
    {client, buffer} = {Client.fetch!().ref, buffer(<<1>>).ref}
    executable = Executable.compile(@text).ref
    {:ok, {:call, run, _, _, _, _}} = Native.advance_dirty_io(executable, [buffer])
    {[family | _], [{measurement, _} | _]} = Native.ok!(Native.selftest_names(true))
    {partition, _} = Native.ok!(Native.mesh_partition(@text, [1], [[[]]], [nil]))
    deferred = Native.ok!(Native.defer("op", [buffer], nil))
    {batch, _, _, _} = Native.ok!(Native.deferred_gather([buffer]))

    [
      log_to: [Process.whereis(Rexla.Log), :info],
      host_open: [nil, 1, 0],
      host_open_beside: [Client.fetch!(:host).ref, 0],
      cuda_open: [0, 0, nil],
      diagnose: [nil],
      selftest_names: [true],
      selftest_family: [0, family, true, self()],
      selftest_measure: [0, measurement, true],
      client_synchronize: [client],
      client_stop: [client],
      client_cache_size: [client],
      memory_collect_with: [Process.whereis(Rexla.Sweeper)],
      memory_statistics: [client],
      memory_regions: [client],
      memory_reset_peak: [client],
      memory_grant: [client, 2 ** 50, false],
      memory_trim: [client],
      memory_forget: [client, 2 ** 50],
      scalar: [{:f, 32}, {:any, 1}],
      pack: [<<1, 2>>, 4],
      unpack: [<<1>>, 4, 2],
      buffer_place: [client, <<1>>, @u8],
      buffer_place_dirty: [client, <<1>>, @u8],
      buffer_read: [buffer, 1],
      buffer_read_dirty: [buffer, 1],
      buffer_deallocate: [buffer],
      buffer_fate: [buffer],
      buffer_to_pointer: [buffer, nil],
      buffer_from_pointer: [client, 0, @u8],
      defer: ["op", [buffer], 1],
      deferred_gather: [[deferred]],
      deferred_finish: [batch, []],
      deferred_settle: [deferred, nil],
      compile: [client, @text, true, {3000, nil}],
      explain: [client, @text],
      explain_compiled: [executable],
      to_ptx: [@text, {8, 0}, {12, 4}],
      mesh_partition: [@text, [1], [[[]]], [nil]],
      mesh_collectives: [partition],
      mesh_start: [partition, [{Executable.compile(partition).ref, [buffer, <<0::64>>]}]],
      profile_twin: [Native.ok!(Native.profile_start()), executable, {1, 1}],
      profile_read: [Native.ok!(Native.profile_start())],
      advance: [executable, {:any, [buffer]}],
      advance_dirty_cpu: [executable, [buffer]],
      advance_dirty_io: [executable, [buffer]],
      advance_apart: [run, {:any, make_ref()}],
      abandon: [run]
    ]
  end

  defp junk do
    exponential = Enum.reduce(1..20, [], fn _, term -> [term | term] end)
    deep = Enum.reduce(1..100_000, {}, fn _, term -> {term} end)

    [:junk, -1, 2 ** 200, 1.5, <<1::3>>, [1 | 2], [[]], %{a: 1}, {}, {:donate, 1}, & &1] ++
      [
        [{:donate, make_ref()}],
        {{:u, 8}, {-1}},
        make_ref(),
        :atomics.new(1, []),
        exponential,
        deep
      ]
  end

  test "junk in any argument of any NIF is refused with what was expected" do
    calls = calls()
    nifs = for {name, arity} <- Native.__info__(:functions), arity > 0, do: {name, arity}
    assert nifs -- for({name, args} <- calls, do: {name, length(args)}) == [exception: 1, ok!: 1]

    for {name, args} <- calls, {arg, position} <- Enum.with_index(args), junk <- junk() do
      args = Enum.map(args, &with({:any, term} <- &1, do: term))

      case apply(Native, name, List.replace_at(args, position, junk)) do
        {:error, {:invalid, message}} ->
          assert byte_size(message) < 400

        other ->
          assert match?({{:any, _}, {:ok, _}}, {arg, other}),
                 "#{name} #{position}: #{inspect(other)}"
      end
    end
  end

  test "a buffer, client or executable that an earlier VM stored says so" do
    output =
      in_new_vm do
        executable =
          Executable.compile("graph main() {\n%x = iota : u8[1]\nreturn %x\n}", client: :host)

        stored = :erlang.term_to_binary({executable, buffer(<<1>>, client: :host)})
        IO.puts("stored:" <> Base.encode64(stored))
      end

    [_, stored] = Regex.run(~r/stored:(\S+)/, output)
    {executable, dead} = stored |> Base.decode64!() |> :erlang.binary_to_term()

    for {wanted, use} <- [
          {"a buffer", fn -> Buffer.to_binary(dead) end},
          {"a buffer", fn -> Buffer.deallocate(dead) end},
          {"a buffer", fn -> Buffer.copy(dead) end},
          {"a buffer", fn -> Executable.run(Executable.compile(@text), [dead], donate: [0]) end},
          {"an executable", fn -> Executable.run(executable, []) end},
          {"a client", fn -> buffer(<<1>>, client: dead.client) end},
          {"a client", fn -> Executable.compile(@text, client: dead.client) end},
          {"a client", fn -> Client.get_memory_statistics(dead.client) end}
        ] do
      assert_raise ArgumentError, ~r/#{wanted}, .* another node, .* an earlier VM/, use
    end
  end

  @tag skip: !System.get_env("REXLA_SIM_PROFILE")
  test "after the CUDA context is lost, CUDA asks for a restart and the host goes on" do
    in_new_vm [{"REXLA_SIM_FAIL", "cuMemAlloc:2:700:sticky"}] do
      text = "graph main(%x: u8[2]) {\n%y = add %x, %x\nreturn %y\n}"
      {executable, x} = {Executable.compile(text), buffer(<<1, 2>>)}

      for use <- [
            fn -> buffer(mebibytes(4)) end,
            fn -> Buffer.to_binary(x) end,
            fn -> Buffer.copy(x, client: :host) end,
            fn -> Executable.run(executable, [x]) end
          ] do
        assert_raise Rexla.Error, ~r/restart the VM/, use
      end

      Buffer.deallocate(x)
      assert settled() == 0
      for _ <- 1..2, do: assert({:ok, _} = Rexla.Native.memory_trim(x.client.ref))
      [y] = Executable.run(Executable.compile(text, client: :host), [<<1, 2>>])
      assert Buffer.to_binary(y) == <<2, 4>>
    end
  end

  # The long kernel would take hours, and ends with its VM.
  @tag :host_only
  test "a short call does not wait for more long ones than there are dirty schedulers" do
    in_new_vm [{"ELIXIR_ERL_OPTIONS", "+SDcpu 1 +SDio 1"}, {"REXLA_CPU_THREADS", "2"}] do
      sum = fn count ->
        text = "graph main() {\n%x = iota : f64[#{count}]\n%y = sum %x\nreturn %y\n}"
        Executable.compile(text, client: :host)
      end

      long = sum.(2 ** 44)
      pids = for _ <- 1..2, do: spawn_link(fn -> Executable.run(long, []) end)

      assert eventually(fn ->
               Enum.all?(pids, &(Process.info(&1, :status) == {:status, :waiting}))
             end)

      :timer.apply_after(60_000, :erlang, :halt, [1, [flush: false]])

      for count <- [10, 1_000_000, 50_000_000] do
        [result] = Executable.run(sum.(count), [])
        assert Buffer.to_binary(result) == <<count * (count - 1) / 2::float-little>>
      end
    end
  end

  test "200 processes that work and are killed get right results and leave no memory behind" do
    assert %{leaked: leaked, kills: kills} = Rexla.Soak.run(Client.fetch!(), 200, 2000)
    assert leaked <= 0 and kills > 0
  end
end
