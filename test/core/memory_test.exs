defmodule Rexla.MemoryTest do
  # These read the allocator's totals, so nothing else may run beside them.
  use ExUnit.Case, async: false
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

  defp in_use(client \\ Client.fetch!()), do: Client.memory(client).in_use

  defp eventually(check, tries \\ 1000) do
    check.() or (tries > 0 and Process.sleep(10) == :ok and eventually(check, tries - 1))
  end

  setup do
    executable = Executable.compile(@forever)
    Enum.each(Process.list(), &:erlang.garbage_collect/1)
    %{executable: executable}
  end

  test "a killed caller stops its loop and frees its memory", %{executable: executable} do
    {test, before} = {self(), in_use()}
    callbacks = %{0 => fn _ -> send(test, :started) end}

    {pid, ref} =
      spawn_monitor(fn -> Executable.run(executable, [<<1>>], callbacks: callbacks) end)

    assert_receive :started
    refute_receive {:DOWN, ^ref, _, _, _}, 100
    assert in_use() >= before + @bytes

    Process.exit(pid, :kill)
    assert_receive {:DOWN, ^ref, _, _, :killed}
    assert eventually(fn -> in_use() <= before end)
  end

  test "a callback that throws frees the run at once", %{executable: executable} do
    before = in_use()
    callbacks = %{0 => fn [buffer] -> throw(Buffer.deallocate(buffer)) end}
    assert catch_throw(Executable.run(executable, [<<1>>], callbacks: callbacks)) == :ok
    assert in_use() <= before
  end

  test "a host read shares the buffer's memory" do
    host = Client.fetch!(client: :host)
    before = in_use(host)
    buffer = Buffer.from_binary(:binary.copy(<<7>>, @bytes), {:u, 8}, {@bytes}, client: host)
    binary = Buffer.to_binary(buffer)
    Buffer.deallocate(buffer)
    assert in_use(host) == before + @bytes
    assert :binary.last(binary) == 7
  end

  test "dead buffers do not pile up in a process that makes no other garbage" do
    host = Client.fetch!(client: :host)
    text = "graph main() {\n %x = iota axis=0 : s32[4194304]\n return %x\n}"
    executable = Executable.compile(text, client: host)
    before = in_use(host)

    most = fn ->
      Enum.max(for _ <- 1..24, do: length(Executable.run(executable, [])) * in_use(host))
    end

    {_, ref} = :erlang.spawn_opt(fn -> exit(most.()) end, [:monitor, min_heap_size: 200_000])
    assert_receive {:DOWN, ^ref, _, _, bytes}
    assert bytes - before <= 160 * 1024 * 1024
  end
end
