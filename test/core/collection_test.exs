Code.require_file("support.exs", __DIR__)

defmodule Rexla.CollectionTest do
  # These read the allocator's totals, so nothing else may run beside them.
  use ExUnit.Case, async: false
  import Rexla.CoreSupport
  alias Rexla.Client

  @mib 1024 * 1024

  # Makes tensors of 16 MiB in a process that never collects by itself, far more of them than the
  # bound. `step` is given each with an accumulator. Returns the highest that memory rose.
  defp churn(acc, step) do
    {client, data} = {Client.fetch!(), mebibytes(16)}
    before = settled()
    Client.reset_peak_memory(client)

    loop = fn ->
      Enum.reduce(1..70, acc.(), fn _, acc -> step.(buffer(data), acc) end)
    end

    roomy = [:monitor, min_heap_size: 1_000_000, min_bin_vheap_size: 100_000_000]
    {_, ref} = :erlang.spawn_opt(loop, roomy)
    assert_receive {:DOWN, ^ref, _, _, reason}, 200_000
    assert reason == :normal
    Client.get_memory_statistics(client).peak - before
  end

  defp large_heap, do: {Enum.to_list(1..2_000_000), []}

  defp count_major_collections(fun) do
    :erlang.trace(:new_processes, true, [:garbage_collection])
    result = fun.()
    :erlang.trace(:all, false, [:garbage_collection])
    {:messages, messages} = Process.info(self(), :messages)
    {result, Enum.count(messages, &match?({:trace, _, :gc_major_start, _}, &1))}
  end

  test "dropped tensors do not pile up under a large heap, and need no full collections" do
    {_, to_build} = count_major_collections(fn -> Task.await(Task.async(&large_heap/0)) end)
    {peak, all} = count_major_collections(fn -> churn(&large_heap/0, fn _, acc -> acc end) end)
    assert peak <= 160 * @mib
    assert all - to_build <= 8
  end

  test "nor do tensors that live long enough to reach the old heap" do
    step = fn new, {heap, recent} -> {heap, Enum.take([new | recent], 10)} end
    assert churn(&large_heap/0, step) <= 800 * @mib
  end

  test "nor those that die in a process which never calls Rexla" do
    sink = :erlang.spawn_opt(&discard/0, [:link, min_heap_size: 100_000])

    step = fn new, nil ->
      send(sink, {self(), new})
      assert_receive :discarded
      nil
    end

    assert churn(fn -> nil end, step) <= 320 * @mib
  end

  test "on the host, dead results are freed before the next run, so their memory is used again" do
    client = Client.fetch!(:host)
    text = "graph main(%x: u8[]) {\n%y = broadcast %x : u8[#{4 * @mib}]\nreturn %y\n}"
    executable = Rexla.Executable.compile(text, client: client)
    before = settled(client)
    Client.reset_peak_memory(client)

    loop = fn -> Enum.each(1..40, fn _ -> Rexla.Executable.run(executable, [<<1>>]) end) end
    {_, ref} = :erlang.spawn_opt(loop, [:monitor, min_heap_size: 50_000])
    assert_receive {:DOWN, ^ref, _, _, :normal}, 200_000
    # It is one result if each destructor runs in time, and 64 MiB without those collections.
    assert Client.get_memory_statistics(client).peak - before <= 32 * @mib
  end

  defp discard do
    receive do: ({from, _} -> send(from, :discarded))
    discard()
  end

  test "a process that falls quiet is collected, and its regions go back with no other call" do
    client = Client.fetch!()
    {before, data} = {settled(), mebibytes(65)}
    {:ok, agent} = Agent.start_link(fn -> buffer(data) end)
    reserved = Client.get_memory_statistics(client).reserved
    Agent.update(agent, fn _ -> nil end)

    assert eventually(fn -> allocated() <= before end)

    assert eventually(fn ->
             Client.get_memory_statistics(client).reserved <= reserved - 65 * @mib
           end)
  end

  test "memory runs out only when nothing dead or cached is left, and small work goes on" do
    in_new_vm do
      platform = if Client.device_count(:cuda) > 0, do: :cuda, else: :host
      fraction = 16 * 2 ** 20 / Rexla.Device.open!(platform, 0).bytes
      Application.put_env(:rexla, :clients, [{platform, memory_fraction: fraction * 1.01}])
      assert Client.get_memory_statistics(Client.fetch!()).reserved == 0
      {ten, type} = {mebibytes(10), {{:u, 8}, {10 * 2 ** 20}}}
      {:ok, holder} = Agent.start_link(fn -> nil end)

      # Only an agent that is no known holder has a reference to the buffer, and that is garbage.
      litter = fn ->
        Task.await(
          Task.async(fn -> then(buffer(ten), &Agent.get(holder, fn _ -> &1.type end)) end)
        )
      end

      litter.()
      Buffer.deallocate(buffer(ten))

      Task.await(
        Task.async(fn ->
          Executable.compile([{[{:const, [], [value: ten], type}], [0]}]).bytes
        end)
      )

      assert allocated() >= byte_size(ten)
      Buffer.deallocate(buffer(ten))

      # A run that has called the host cannot start again, so it has to wait where it is.
      executable =
        Executable.compile("""
        graph main(%x: u8[]) {
          %call = host_call %x id=0 results=[u8[]]
          %y = result %call index=0
          %wide = convert %y : f64[]
          %z = broadcast %wide : f64[1000000]
          return %z
        }
        """)

      callbacks = %{0 => fn args -> send(self(), litter.()) && args end}
      [result] = Executable.run(executable, [<<3>>], callbacks: callbacks)
      assert Buffer.to_binary(result, limit: 1) == <<3.0::float-little>>
      assert {:messages, [{:u, 8}]} = Process.info(self(), :messages)

      error = assert_raise Rexla.OutOfMemoryError, fn -> buffer(ten) end
      assert {error.requested, error.in_use} == {byte_size(ten), 8_000_000}
      assert_in_delta error.free + error.in_use, 16 * 2 ** 20, 2 ** 18
      assert error.largest_free_block in 1..error.free
      assert error.message =~ "#{error.in_use} in use and #{error.free} free"

      callbacks = %{0 => fn args -> send(self(), buffer(mebibytes(2))) && args end}

      assert_raise Rexla.OutOfMemoryError, fn ->
        Executable.run(executable, [<<3>>], callbacks: callbacks)
      end

      assert Buffer.to_binary(buffer(<<1, 2>>)) == <<1, 2>>
      assert Buffer.deallocate(result) == :ok
    end
  end
end
