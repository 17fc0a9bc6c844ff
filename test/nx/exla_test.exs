defmodule Rexla.EXLATest do
  # What is left of EXLA's surface after the rename: it works, or it says why not.
  use Rexla.Case, async: true
  alias Rexla.{BinaryBuffer, Client, CustomBlock, DeviceBuffer, Executable, Typespec}

  test "MLIR is refused" do
    for call <- [fn -> Rexla.to_mlir_module(& &1, [1]) end, &Typespec.token/0],
        do: assert_raise(ArgumentError, ~r/does not use MLIR. Rexla.explain/, call)
  end

  test "storing an executable is refused" do
    executable = Executable.compile("graph main(%a: u8[1]) {\nreturn %a\n}")

    for call <- [
          fn -> Executable.dump(executable) end,
          fn -> Executable.load(executable.client, %{}) end
        ],
        do: assert_raise(ArgumentError, ~r/not support Executable.*cache: path/, call)
  end

  test "other platforms are refused by name" do
    for name <- [:rocm, :tpu] do
      assert_raise Rexla.Error, ~r/not support the platform :#{name}/, fn ->
        Rexla.jit_apply(& &1, [1], client: name)
      end
    end
  end

  test "a handler of XLA's is refused, and a block that skips it runs its body" do
    handler = {:ok, %Rexla.CustomCall.Spec{call_target_name: "negate"}}

    negate = fn a, platform ->
      answer = fn _out, _args, client ->
        if client.platform == platform, do: handler, else: :skip
      end

      Nx.block(%CustomBlock{answer: answer}, [a], a, fn _, a -> Nx.negate(a) end)
    end

    assert_gives(&negate.(&1, :tpu), [plain([1, 2])], plain([-1, -2]))

    assert_raise ArgumentError, ~r/"negate" names a handler of XLA.* Give :entry with :ptx/, fn ->
      Rexla.jit_apply(&negate.(&1, :host), [plain([1, 2])], client: :host)
    end
  end

  test "device buffers" do
    typespec =
      {:u, 8} |> Typespec.tensor({1}) |> Typespec.to_type({:u, 16}) |> Typespec.to_shape({2})

    buffer = DeviceBuffer.place_on_device(<<1, 2, 3, 4>>, typespec, Client.fetch!(:host), 0)
    copy = DeviceBuffer.copy_to_device(buffer, Client.fetch!(Client.default_name()), 0)
    assert DeviceBuffer.deallocate(buffer) == :ok
    assert DeviceBuffer.read(copy, 2) == <<1, 2>>

    add =
      Executable.compile("graph main(%a: u16[2], %b: u16[2]) {\n%c = add %a, %b\nreturn %c\n}")

    [sum] = Executable.run(add, [copy, BinaryBuffer.from_binary(<<1, 1, 1, 1>>, typespec)])
    assert DeviceBuffer.read(sum) == <<2, 3, 4, 5>>
  end
end
