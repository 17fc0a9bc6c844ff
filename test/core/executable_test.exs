defmodule Rexla.ExecutableTest do
  use ExUnit.Case, async: true
  alias Rexla.{Buffer, Executable}

  doctest Executable

  @dot """
  graph main(%a: f32[2], %b: f32[2]) {
    %c = dot %a, %b left=[0] right=[0]
    return %c
  }
  """

  @call """
  graph main(%x: u8[2]) {
    %double = add %x, %x
    %call = host_call %double id=7 results=[u8[2]]
    %answer = result %call index=0
    %y = add %answer, %x
    return %y
  }
  """

  defp f32(numbers), do: for(number <- numbers, into: <<>>, do: <<number::float-32-little>>)

  defp run(executable, args, opts \\ []),
    do: executable |> Executable.run(args, opts) |> Enum.map(&Buffer.to_binary/1)

  @tag :every_profile
  test "a plan of one launch refuses wrong arguments as any other does" do
    %{ref: ref} =
      Executable.compile("graph main(%x: u8[2]) {\n%y = add %x, %x\nreturn %y\n}", client: :host)

    [x, gone] = for _ <- 1..2, do: Buffer.from_binary(<<1, 2>>, {:u, 8}, {2}, client: :host)
    Buffer.deallocate(gone)

    for {sources, cause} <- [
          {[], "expected 1 arguments"},
          {[x.ref, x.ref], "expected 1 arguments"},
          {[x.ref | :tail], "expected a list"},
          {[<<1>>], "has 1 bytes"},
          {[gone.ref], "deallocated"}
        ] do
      assert {:error, {:invalid, message}} = Rexla.Native.advance(ref, sources)
      assert message =~ cause
    end
  end

  test "runs a text on binaries and on buffers from any device" do
    executable = Executable.compile(@dot)
    assert executable.inputs == [{{:f, 32}, {2}}, {{:f, 32}, {2}}]
    on_host = Buffer.from_binary(f32([1, 2]), {:f, 32}, {2}, client: :host)
    assert run(executable, [on_host, f32([2, 3])]) == [f32([8])]
  end

  test "runs statements with every kind of attribute" do
    statements = [
      {:const, [], [value: [1, 2.5, :neg_infinity]], {{:f, 32}, {3}}},
      {:const, [], [value: f32([3, 3, 3])], {{:f, 32}, {3}}},
      {:max, [0, 1], [], nil},
      {:argmax, [2], [tie_break: :high], {{:u, 8}, {}}},
      {:const, [], [value: 2 ** 64 - 1], {{:u, 64}, {}}}
    ]

    assert run(Executable.compile([{statements, [2, 3, 4]}]), []) ==
             [f32([3, 3, 3]), <<2>>, <<-1::64>>]
  end

  test "a bad program is refused with its cause" do
    for {program, message} <- [
          {"graph main() {\n  %x = frobnicate\n  return %x\n}", "line 2: frobnicate"},
          {<<255>>, "UTF-8"},
          {:program, "a text or a list of graphs"},
          {[], "needs a graph"},
          {[{[:add], []}], "expected a statement"},
          {[{[{:negate, [0], [], nil}], [0]}], "not defined before its use"},
          {[{[{:negate, [0 | 1], [], nil}], [0]}], "expected a list of positions"},
          {[{[{:const, [], [value: [[1]]], {{:u, 8}, {1}}}], [0]}], "expected a number"}
        ] do
      error = assert_raise ArgumentError, fn -> Executable.compile(program) end
      assert error.message =~ message
    end
  end

  test "wrong arguments are refused" do
    executable = Executable.compile(@dot)
    good = f32([1, 2])
    freed = tap(Buffer.from_binary(good, {:f, 32}, {2}), &Buffer.deallocate/1)

    for {args, message} <- [
          {[good], "a list of 2 arguments"},
          {[good, f32([1])], "argument 1 has 4 bytes"},
          {[good, Buffer.from_binary(good, {:s, 32}, {2})],
           "argument 1 to be a binary or a buffer"},
          {[freed, good], "deallocated"}
        ] do
      error = assert_raise ArgumentError, fn -> Executable.run(executable, args) end
      assert error.message =~ message
    end
  end

  test "memory that cannot be had is an error, and the client goes on" do
    text = "graph main() {\n %x = iota axis=0 : f64[140737488355328]\n return %x\n}"

    error =
      assert_raise Rexla.OutOfMemoryError, fn -> Executable.run(Executable.compile(text), []) end

    assert error.requested == 1_125_899_906_842_624
    assert run(Executable.compile(@dot), [f32([1, 2]), f32([2, 3])]) == [f32([8])]
  end

  describe "a host call" do
    test "runs in the caller, and may use the device" do
      executable = Executable.compile(@call)

      inner = fn [buffer] ->
        send(self(), Buffer.to_binary(buffer))
        Executable.run(executable, [buffer], callbacks: %{7 => fn _ -> [<<10, 20>>] end})
      end

      assert run(executable, [<<1, 2>>], callbacks: %{7 => inner}) == [<<13, 26>>]
      assert_received <<2, 4>>
    end

    test "passes on exceptions, and has its results checked" do
      call = &Executable.run(Executable.compile(@call), [<<1, 2>>], callbacks: &1)
      assert_raise RuntimeError, "mine", fn -> call.(%{7 => fn _ -> raise "mine" end}) end
      assert_raise ArgumentError, ~r/host call 7/, fn -> call.(%{}) end
      assert_raise ArgumentError, ~r/list of 1 results/, fn -> call.(%{7 => fn _ -> :ok end}) end
      assert_raise ArgumentError, ~r/has 1 bytes/, fn -> call.(%{7 => fn _ -> [<<1>>] end}) end
    end
  end

  test "many processes compile and run at once" do
    results =
      Task.async_stream(
        1..32,
        fn n -> run(Executable.compile(@dot), [f32([n, 1]), f32([2, n])]) end,
        max_concurrency: 16,
        timeout: :infinity
      )

    assert Enum.to_list(results) == for(n <- 1..32, do: {:ok, [f32([3 * n])]})
  end
end
