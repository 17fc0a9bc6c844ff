Code.require_file("support.exs", __DIR__)

defmodule Rexla.MemoryTest do
  # These read the allocator's totals, so nothing else may run beside them.
  use ExUnit.Case, async: false
  import Rexla.CoreSupport
  alias Rexla.{Buffer, Client, Executable}

  @bytes 65_536

  @forever """
  graph test(%x: u8[65536]) {
    %go = any %x
    return %go
  }
  graph body(%x: u8[65536]) {
    %y = reverse %x
    return %y
  }
  graph main(%seed: u8[]) {
    %x = broadcast %seed : u8[65536]
    %started = host_call %x id=0
    %loop = while %x test=@test body=@body
    %y = result %loop index=0
    return %y
  }
  """

  setup do
    executable = Executable.compile(@forever)
    settled()
    %{executable: executable}
  end

  test "a killed caller stops its loop and frees its memory", %{executable: executable} do
    {test, before} = {self(), allocated()}
    callbacks = %{0 => fn _ -> send(test, :started) end}

    {pid, ref} =
      spawn_monitor(fn -> Executable.run(executable, [<<1>>], callbacks: callbacks) end)

    assert_receive :started
    refute_receive {:DOWN, ^ref, _, _, _}, 100
    assert allocated() >= before + @bytes

    Process.exit(pid, :kill)
    assert_receive {:DOWN, ^ref, _, _, :killed}
    assert eventually(fn -> allocated() <= before end)
  end

  test "a callback that throws frees the run at once", %{executable: executable} do
    before = allocated()
    callbacks = %{0 => fn [buffer] -> throw(Buffer.deallocate(buffer)) end}
    assert catch_throw(Executable.run(executable, [<<1>>], callbacks: callbacks)) == :ok
    assert allocated() <= before
  end

  test "a host read shares the buffer's memory" do
    host = Client.fetch!(client: :host)
    before = allocated(host)
    buffer = Buffer.from_binary(:binary.copy(<<7>>, @bytes), {:u, 8}, {@bytes}, client: host)
    binary = Buffer.to_binary(buffer)
    Buffer.deallocate(buffer)
    assert allocated(host) == before + @bytes
    assert :binary.last(binary) == 7
  end

  test "a host read can be matched in fields of odd sizes, which the VM loads from before it" do
    data = :binary.copy(<<1, 2, 3>>, 1_400_000)
    shape = {byte_size(data)}

    for buffer <- for(_ <- 1..24, do: Buffer.from_binary(data, {:u, 8}, shape, client: :host)) do
      assert <<0x010203::24, _::binary>> = binary = Buffer.to_binary(buffer)
      assert binary |> binary_part(0, 300) |> Base.encode64() == String.duplicate("AQID", 100)
    end
  end

  test "the statistics follow buffers, holes and the peak" do
    in_new_vm do
      client = Client.fetch!()
      [a, b, c] = for _ <- 1..3, do: buffer(:binary.copy(<<1>>, 2 ** 19))
      Buffer.deallocate(b)

      assert Client.get_memory_statistics(client) == %{
               allocated: 2 ** 20,
               peak: 3 * 2 ** 19,
               per_device: Map.put(Map.new(1..client.device_count, &{&1 - 1, 0}), 0, 2 ** 20),
               reserved: 2 ** 21,
               largest_free_block: 2 ** 19,
               fragmentation: 0.5
             }

      Buffer.deallocate(c)
      assert Client.reset_peak_memory(client) == :ok
      assert %{peak: 524_288, fragmentation: +0.0} = Client.get_memory_statistics(client)
      Buffer.deallocate(a)
    end
  end

  describe "an executable with a constant" do
    setup do
      data = :rand.bytes(@bytes)

      statements = [
        {:host_call, [], [id: 0], nil},
        {:const, [], [value: data], {{:u, 8}, {@bytes}}},
        {:reverse, [1], [], nil},
        {:reverse, [2], [], nil}
      ]

      %{data: data, program: [{statements, [3]}]}
    end

    test "is shared through the cache, unless that is bypassed", %{program: program} do
      growth = fn cache ->
        before = allocated()
        send(self(), Executable.compile(program, cache: cache))
        allocated() - before
      end

      path = Path.join(System.tmp_dir!(), "rexla-code-#{System.pid()}")
      on_exit(fn -> File.rm(path) end)

      assert Enum.map([false, true, true, false, path], growth) == [
               @bytes,
               @bytes,
               0,
               @bytes,
               @bytes
             ]

      assert_raise ArgumentError, ~r/:cache to be true, false or a path/, fn -> growth.(:no) end
    end

    test "can be evicted while it runs, and is freed afterwards", %{data: data, program: program} do
      evict = fn _ -> Rexla.Cache.evict_large(@bytes) && settled() end
      before = evict.([])

      run = fn ->
        [result] = Executable.run(Executable.compile(program), [], callbacks: %{0 => evict})
        Buffer.to_binary(result) == data
      end

      assert Task.await(Task.async(run), :infinity)
      assert eventually(fn -> allocated() <= before end)
    end
  end
end
