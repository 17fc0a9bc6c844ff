Code.require_file("support.exs", __DIR__)

defmodule Rexla.QueueTest do
  # Each test has a VM of its own, since buffers with regions of their own are never queued.
  use ExUnit.Case, async: true
  import Rexla.CoreSupport

  @moduletag :cuda
  @regions {"REXLA_CUDA_EXACT_ALLOCATIONS", "0"}

  test "a warm op needs no dirty scheduler, whatever its arguments are" do
    in_new_vm [@regions] do
      text = "graph main(%x: u8[2], %y: u8[2]) {\n%z = add %x, %y\nreturn %z\n}"
      {add, start} = {Executable.compile(text), buffer(<<0, 1>>)}
      operands = [<<1, 1>>, buffer(<<1, 1>>).ref, buffer(<<1, 1>>, client: :host).ref]

      sum =
        for _ <- 1..30, operand <- operands, reduce: start.ref do
          sum ->
            assert {:ok, {:done, [next]}} = Rexla.Native.advance(add.ref, [sum, operand])
            next
        end

      assert Buffer.to_binary(%{start | ref: sum}) == <<90, 91>>

      [sum] = Enum.reduce(1..3000, [start], fn _, [x] -> Executable.run(add, [x, <<1, 1>>]) end)
      assert Buffer.to_binary(sum) == <<3000, 3001>>
    end
  end

  @tag skip: !System.get_env("REXLA_SIM_PROFILE")
  test "a queued launch that fails is logged, and raises where its result is read" do
    output =
      in_new_vm [@regions, {"REXLA_SIM_FAIL", "cuLaunchKernel:1:701,cuLaunchKernel:2:701"}] do
        double = Executable.compile("graph main(%x: u8[1]) {\n%y = add %x, %x\nreturn %y\n}")
        x = buffer(<<1>>)
        derived = Executable.run(double, Executable.run(double, [x]))
        assert_raise Rexla.Error, ~r/CUDA error 701/, fn -> Buffer.to_binary(hd(derived)) end
        assert_raise Rexla.Error, ~r/CUDA error 701/, fn -> Client.synchronize(x.client) end
        assert Buffer.to_binary(hd(Executable.run(double, [x]))) == <<2>>
        :sys.get_state(Rexla.Log)
      end

    assert output =~ "queued work failed"
  end

  test "processes that queue work, replay graphs and are killed leave no memory behind" do
    in_new_vm [@regions] do
      Code.require_file("test/core/soak.exs")
      assert %{leaked: leaked, kills: kills} = Rexla.Soak.run(Client.fetch!(), 50, 1000)
      assert leaked <= 0 and kills > 0
    end
  end
end
