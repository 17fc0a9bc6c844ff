Code.require_file("machine.exs", __DIR__)

defmodule Rexla.DriverRoomTest do
  # What the driver needs for itself is found among dead buffers, as a buffer's memory is.
  use Rexla.Machine

  @settings [REXLA_CUDA_EXACT_ALLOCATIONS: 0, REXLA_SIM_MEMORY: 2 ** 30]

  test "a kernel's local memory comes from its caller's dead buffers", %{folder: folder} do
    on boot(folder, @settings) do
      assert add(1) == [2, 3, 4]
      Process.put(:ballast, Rexla.Buffer.from_binary(<<0::size(2 ** 26)>>, {:u, 8}, {2 ** 23}))
      free = 2 ** 30 - count("live.bytes") - count("live.driver_bytes")
      simulate(SPILL: ".entry:1040", TAKEN: free - 2 ** 18)

      error = assert_raise Rexla.OutOfMemoryError, ~r/driver has no room/, fn -> add(2) end
      assert error.requested == 0 and error.in_use >= 2 ** 23
      Process.delete(:ballast)
      assert add(2) == [3, 4, 5]
    end
  end

  test "a launch by the card's thread has another process collected", %{folder: folder} do
    on boot(folder, @settings) do
      double = Rexla.Executable.compile("graph main(%x: u8[1]) {\n%y = add %x, %x\nreturn %y\n}")
      x = Rexla.Buffer.from_binary(<<1>>, {:u, 8}, {1})

      # A copy in a message is garbage once it has been received, and the sweeper knows no holder.
      holder = spawn_link(fn -> receive(do: (_ -> Process.sleep(:infinity))) end)

      make = fn ->
        send(holder, Rexla.Buffer.from_binary(<<0::size(2 ** 26)>>, {:u, 8}, {2 ** 23}))
      end

      {_, maker} = spawn_monitor(make)
      assert_receive {:DOWN, ^maker, _, _, :normal}, 60_000
      Rexla.Client.synchronize(x.client)
      assert Rexla.Client.get_memory_statistics(x.client).allocated > 2 ** 23

      simulate(FAIL: "cuLaunchKernel:1:2,cuLaunchKernel:2:2")
      assert {:ok, {:done, [y]}} = Rexla.Native.advance(double.ref, [x.ref])
      assert Rexla.Buffer.to_binary(%{x | ref: y}) == <<2>>
      assert Rexla.Client.get_memory_statistics(x.client).reserved < 2 ** 23
    end
  end
end
