Code.require_file("support.exs", __DIR__)

defmodule Rexla.CustomCall.ErrorsTest do
  use Rexla.Case, async: true
  import Rexla.CustomKernels

  @moduletag :cc

  setup_all do: %{library: build_library()}

  # Compiling is enough: nothing is launched.
  defp assert_refused(client, library, cases) do
    for {fields, message} <- cases do
      assert_raise ArgumentError, message, fn ->
        Rexla.compile(&scale(library, &1, 1, 1, fields), [plain([1.0])], client: client)
      end
    end
  end

  test "a wrong spec is refused with the block and the cause", %{library: library} do
    assert_refused(:host, library, [
      {[library: nil], ~r/CustomCall of Rexla.CustomBlock: give exactly one of/},
      {[ptx: ptx()], ~r/give exactly one of/},
      {[library: nil, ptx: ptx()], ~r/:ptx is for the platform :cuda, and the client's is :host/},
      {[entry: nil], ~r/:entry to be a string/},
      {[entry: "a b"], ~r/"a b" is not the name of an entry point/},
      {[grid: 1], ~r/only for CUDA/},
      {[zeroed: [1]], ~r/positions below 1/},
      {[attributes: [{"k", "1 : i64"}]], ~r/use :parameters/},
      {[operand_element_types: [:f32, :f32]], ~r/:default or 1 types/},
      {[parameters: [7]], ~r/7 is not a parameter/},
      {[parameters: [result: 1]], ~r/not a parameter of a call with 1 operands and 1 results/},
      {[parameters: [scratch: -1]], ~r/not a parameter/},
      {[parameters: [s32: 2 ** 31]], ~r/type {:s, 32} cannot be 2147483648/},
      {[parameters: [u8: 0.5]], ~r/cannot be 0.5/},
      {[parameters: [int: 1]], ~r/invalid numerical type: :int/}
    ])

    block = %Rexla.CustomBlock{answer: fn _, _, _ -> :ok end}

    assert_raise ArgumentError, ~r/must return :skip or {:ok, .*got: :ok/, fn ->
      Rexla.jit_apply(&Nx.block(block, [&1], &1, fn _, x -> x end), [1])
    end
  end

  test "a library that is missing, damaged or lacks a symbol", %{library: library} do
    [text, part] = Enum.map(~w(text part), &Path.join(folder(), &1))
    File.write!(text, String.duplicate("not a library\n", 100))
    File.write!(part, library |> File.read!() |> binary_part(0, 2000))

    assert_refused(:host, library, [
      {[library: library <> ".1"], ~r/cannot read .*kernels.so.1: no such file/},
      {[library: text], ~r/scale cannot load its library: invalid ELF header/},
      {[library: part], ~r/the library of scale is cut short/},
      {[library: build_library(["-DIMPORTS"])], ~r/undefined symbol: absent_everywhere/},
      {[entry: "shift"], ~r/shift is not a symbol that its library exports/}
    ])
  end

  test "a host function's failure raises its message", %{library: library} do
    run = &Rexla.jit_apply(fn x -> scale(library, x, 5, 1, &1) end, [1.0], client: :host)
    message = "the custom call scale returned 22: it takes 4 parameters, not 2"
    assert_raise Rexla.Error, message, fn -> run.(parameters: []) end
    assert Nx.to_number(run.([])) == 5
  end

  @tag :cuda
  @tag :every_profile
  test "a kernel that cannot be launched is refused as it loads", %{library: library} do
    triton = String.replace(ptx(), ".maxntid 64, 1, 1", ".reqntid 64")
    mirror = [entry: "mirror", parameters: [s32: 0]]

    assert_refused(:cuda, nil, [
      {[ptx: String.replace(ptx(), "mul.f32", "mull.f32")], ~r/driver refuses: .*log.*mull/},
      {[ptx: "kernels.ptx"], ~r/the code itself or {:file, path}/},
      {[ptx: nil, cubin: ptx()], ~r/not an ELF file/},
      {[ptx: nil, library: library], ~r/:library is for the platform :host/},
      {[entry: "shift"], ~r/shift is not an entry point of its ptx. There are: scale, tally/},
      {[parameters: [s32: 1]], ~r/takes 4 parameters of \[8, 8, 4, 4\] bytes, and is given 3/},
      {[parameters: [s64: 1, f32: 1]], ~r/is given 4 of \[8, 8, 8, 4\]/},
      {[grid: nil], ~r/:grid to be a positive integer/},
      {[block: {1, 0}], ~r/:block to be a positive integer/},
      {[grid: {1, 65_536}], ~r/grid \[1, 65536, 1\], and a card allows/},
      {[block: {1, 1, 65}], ~r/block \[1, 1, 65\], and a card allows/},
      {[block: {64, 32}], ~r/2048 threads in a block, and this kernel can have 1024/},
      {[block: 128] ++ mirror, ~r/128 threads in a block, and this kernel can have 64/},
      {[ptx: triton] ++ mirror, ~r/block \[32, 1, 1\], and its .reqntid requires \[64, 1, 1\]/}
    ])
  end
end
