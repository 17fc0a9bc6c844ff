Code.require_file("support.exs", __DIR__)

defmodule Rexla.CustomCall.CheckTest do
  use Rexla.Case, async: true
  import Nx.Defn
  import Rexla.CustomKernels
  alias Rexla.CustomCall.{Check, CheckError}

  @moduletag :cc

  setup_all do: %{library: build_library()}

  # A copy of 5 by 8 elements, which writes the one at `from` to `to`, and adds `error` to it.
  defp check_copy(library, {from, to, error}, opts \\ []) do
    fields = [entry: "faulty", parameters: [s32: 40, s32: from, s32: to, f32: error]]
    Check.run!(&block(library, fields, [&1], fn x -> x end), [sample({5, 8}, :f32)], opts)
  end

  test "right kernels pass", %{library: library} do
    assert check_copy(library, {3, 3, 0}) == :ok
    assert Check.run!(&tally(library, &1), [plain([-1, 0, 0x2D2D2D2D, 0])]) == :ok
    assert Check.run!(&elem(tally(library, &1), 1), [plain([-1])]) == :ok
    special = plain([:nan, :infinity, :neg_infinity, 1.0e-40])
    assert Check.run!(Rexla.jit(&scale(library, &1, 2, 2)), [special]) == :ok
  end

  test "a huge element hides no error in the others", %{library: library} do
    fields = [entry: "faulty", parameters: [s32: 3, s32: 1, s32: 1, f32: 100]]
    copy = &block(library, fields, [&1], fn x -> x end)
    assert_raise CheckError, fn -> Check.run!(copy, [plain([-1.0e9, 1, 2])]) end
  end

  test "each kind of fault is found and placed", %{library: library} do
    for {how, fault, position, message} <- [
          {{11, 11, 0.01}, :wrong_value, [1, 3], ~r/faulty is wrong in 1 of the 40 elements/},
          {{11, 11, :nan}, :wrong_value, [1, 3], ~r/it gives :nan, and the default body/},
          {{39, 38, 0}, :unwritten, [4, 7], ~r/never wrote 1 of the 40 elements of result 0/},
          {{0, -1, 0}, :write_before, nil, ~r/up to 4 bytes before the start of result 0/},
          {{0, -1024, 0}, :write_before, nil, ~r/up to 4096 bytes before/},
          {{0, 40, 0}, :write_after, nil, ~r/up to 4 bytes past the end of result 0/},
          {{0, 1063, 0}, :write_after, nil, ~r/up to 4096 bytes past/}
        ] do
      error = assert_raise CheckError, message, fn -> check_copy(library, how) end
      assert {error.entry, error.fault, error.position} == {"faulty", fault, position}
    end
  end

  test "a result that had to be zeroed, and scratch memory that is too small", %{library: library} do
    check = &Check.run!(fn x -> tally(library, x, &1) end, [plain([1, 2, 3])])
    assert_raise CheckError, ~r/is wrong in 1 .* of result 1/, fn -> check.(zeroed: []) end

    assert_raise CheckError, ~r/4 bytes past the end of scratch buffer 1/, fn ->
      check.(parameters: [s32: 3, scratch: 12, zeros: 8])
    end
  end

  test "results of every kind of type are compared", %{library: library} do
    # The code copies 16 bytes, and is right if the default body changes nothing.
    fields = [entry: "faulty", parameters: [s32: 4, s32: 0, s32: 0, f32: 0]]

    for {type, count} <- [
          u4: 16,
          s8: 16,
          f8: 16,
          bf16: 8,
          f16: 8,
          u64: 2,
          f64: 2,
          c64: 2,
          c128: 1
        ] do
      x = plain(List.duplicate(1, count), type)
      check = &Check.run!(fn x -> block(library, fields, [x], &1) end, [x])
      assert check.(& &1) == :ok
      assert_raise CheckError, ~r/is wrong in #{count} of/, fn -> check.(&Nx.add(&1, &1)) end
    end
  end

  test "the tolerance can be set", %{library: library} do
    assert check_copy(library, {11, 11, 1.0e-5}) == :ok
    assert check_copy(library, {11, 11, 0.01}, atol: 0.02) == :ok
    assert_raise CheckError, fn -> check_copy(library, {11, 11, 1.0e-5}, rtol: 0) end

    assert_raise ArgumentError, ~r/:rtol to be/, fn ->
      check_copy(library, {0, 0, 0}, rtol: -1)
    end
  end

  defn count_up(x, opts \\ []) do
    while x, x < 3 do
      opts[:step].(x) + 1
    end
  end

  test "every iteration is checked, and checking nothing is an error", %{library: library} do
    # They agree on 0, which is the first operand.
    fun = &count_up(&1, step: fn x -> scale(library, x, 2, 1) end)
    message = ~r/it gives 2.0, and the default body 1.0/
    assert_raise CheckError, message, fn -> Check.run!(fun, [0.0]) end
    assert_raise ArgumentError, ~r/no custom kernel ran/, fn -> Check.run!(fun, [5.0]) end
  end
end
