defmodule Rexla.KnownCasesTest do
  # Cases from bug reports against other backends, each with others of its kind, eager and jitted.
  use Rexla.Case, async: true
  import Nx.Defn
  alias Nx.LinAlg

  defp key(seed), do: reference(&Nx.Random.key/1, [seed])

  # The eager and the jitted result, for a check that is not an equality.
  defp both(fun, args) do
    moved = Enum.map(args, &Nx.backend_copy(&1, Rexla.Backend))
    [apply(fun, moved), Rexla.jit_apply(fun, args)]
  end

  defp assert_shuffles(shape, opts) do
    fun = &elem(Nx.Random.shuffle(&1, Nx.iota(shape, axis: -1), opts), 0)
    [eager, jitted] = Enum.map(both(fun, [key(42)]), &Nx.to_flat_list/1)
    ordered = Enum.to_list(0..(elem(shape, tuple_size(shape) - 1) - 1))
    rows = Enum.chunk_every(eager, length(ordered))

    assert eager == jitted
    assert Enum.all?(rows, &(&1 != ordered and Enum.sort(&1) == ordered))
    assert Enum.uniq(rows) == rows
  end

  @tag :host_only
  test "a shuffle of a million elements is a permutation", do: assert_shuffles({1_000_000}, [])

  test "a shuffle in two rounds, and one of each row, are permutations" do
    assert_shuffles({2049}, [])
    assert_shuffles({3, 33}, axis: 1, independent: true)
  end

  test "a stable argsort keeps equal values in order, in both directions" do
    for type <- [:u8, :s32, :s64 | float_types()], direction <- [:asc, :desc] do
      fun = &Nx.argsort(&1, stable: true, direction: direction)
      assert_gives(fun, [plain(List.duplicate(1, 100), type)], plain(Enum.to_list(0..99)))
    end
  end

  test "NaN sorts after infinity" do
    sorted = [:neg_infinity, 1, :infinity, :nan]

    for type <- [:f8 | float_types()] do
      assert_gives(
        &{Nx.sort(&1), Nx.sort(&1, direction: :desc), Nx.argsort(&1)},
        [plain([:nan, 1, :neg_infinity, :infinity], type)],
        {plain(sorted, type), plain(Enum.reverse(sorted), type), plain([2, 1, 3, 0])}
      )
    end
  end

  test "NaN wins argmax and argmin and their reductions, wherever it is" do
    fun = &{Nx.argmax(&1), Nx.argmin(&1), Nx.reduce_max(&1), Nx.reduce_min(&1)}
    long = for at <- [0, 31, 256], do: {List.replace_at(Enum.to_list(1..257), at, :nan), at}

    for type <- float_types(), {numbers, at} <- [{[1, :nan, 2], 1} | long] do
      nan = plain(:nan, type)
      assert_gives(fun, [plain(numbers, type)], {plain(at), plain(at), nan, nan})
    end
  end

  test "integer powers wrap" do
    assert_gives(&Nx.pow(&1, 64), [plain(2, :s64)], plain(0, :s64))

    for type <- integer_types() do
      {_, bits} = Nx.Type.normalize!(type)
      args = [plain([2, 2, 3, 0], type), plain([bits, bits - 1, bits, 0], type)]
      assert_gives(&Nx.pow/2, args, plain([0, 2 ** (bits - 1), 3 ** bits, 1], type))
    end
  end

  test "the logarithm of 0 is -Inf, and of less NaN" do
    assert_gives(&Nx.log/1, [plain([0, -1])], plain([:neg_infinity, :nan]))

    for type <- float_types() do
      expected = plain([:neg_infinity, :neg_infinity, :nan], type)
      fun = &{Nx.log(&1), Nx.log1p(Nx.subtract(&1, 1))}
      assert_gives(fun, [plain([0.0, -0.0, -1], type)], {expected, expected})
    end
  end

  test "infinite limits clip nothing, as operands and as constants" do
    for type <- float_types() do
      a = plain([1, 2, 3, :infinity, :neg_infinity], type)
      assert_gives(&Nx.clip/3, [a, plain(:neg_infinity, type), plain(:infinity, type)], a)
      fun = &Nx.clip(&1, Nx.Constants.neg_infinity(type), Nx.Constants.infinity(type))
      assert_gives(fun, [a], a)
    end
  end

  test "contracted axes pair up in the order given" do
    fun = fn -> Nx.dot(Nx.iota({2, 3}), [0, 1], Nx.iota({3, 2}), [1, 0]) end
    assert_gives(fun, [], plain(50))

    for type <- [:s32, :f32], left <- [[1, 2], [2, 1]], right <- [[1, 3], [3, 1]] do
      args = [sample({2, 3, 3, 4}, type), sample({2, 3, 5, 3}, type, 1)]
      assert_agrees(&Nx.dot(&1, left, [0], &2, right, [0]), args)
    end
  end

  test "the indices of one element may differ in type" do
    for {row, column} <- [u32: :s64, s8: :u64, u64: :s32, u8: :s16] do
      fun = &{Nx.eye(4)[[&1, &2]], Nx.iota({4, 4})[[&1, &2]]}
      assert_gives(fun, [plain(2, row), plain(0, column)], {plain(0), plain(8)})
    end
  end

  test "the greatest index of each type clamps to the end, and the least to the start" do
    a = plain([10, 20, 30])

    fun = fn a, at ->
      {Nx.take(a, at), Nx.take_along_axis(a, at), Nx.gather(a, Nx.new_axis(at, 1)),
       Nx.slice(a, [at[0]], [1]), Nx.put_slice(a, [at[0]], a[0..0])}
    end

    for type <- integer_types() do
      high = reference(&Nx.new_axis(Nx.Constants.max(&1), 0), [type])
      low = reference(&Nx.new_axis(Nx.Constants.min(&1), 0), [type])
      {first, last} = {plain([10]), plain([30])}
      assert_gives(fun, [a, high], {last, last, last, last, plain([10, 20, 10])})
      assert_gives(fun, [a, low], {first, first, first, first, a})
    end
  end

  test "padding with a number keeps a small type" do
    for type <- [:s4, :u4, :s8, :u8, :s16, :u16, :f8, :f16, :bf16] do
      assert_gives(&Nx.pad(&1, 0, [{0, 1, 0}]), [plain([1, 5], type)], plain([1, 5, 0], type))
    end
  end

  defnp ones(a, opts) do
    one = Nx.tensor(1, type: opts[:type])
    {one, a + one}
  end

  test "a constant inside defn has its value in each float type" do
    for type <- [:f8, :f8_e4m3fn, :c64 | float_types()] do
      assert_gives(&ones(&1, type: type), [plain(3, type)], {plain(1, type), plain(4, type)})
    end
  end

  defnp doubled(map) do
    while map, map.count < 3 do
      %{count: map.count + 1, inner: {elem(map.inner, 0) * 2, elem(map.inner, 1)}}
    end
  end

  defnp in_either_branch(flag, map),
    do: {if(flag, do: doubled(map), else: map), if(flag, do: map, else: doubled(map))}

  test "a while that carries nested containers, inside either branch of an if" do
    before = %{count: plain(0), inner: {plain([1.0, 2.0]), %{kept: plain(7, :u8)}}}
    later = %{count: plain(3), inner: {plain([8.0, 16.0]), %{kept: plain(7, :u8)}}}
    assert_gives(&in_either_branch/2, [plain(1), before], {later, before})
    assert_gives(&in_either_branch/2, [plain(0), before], {before, later})
  end

  test "the svd of zeros has identities for factors" do
    for type <- [:f32, :f64], {rows, columns} <- [{1, 1}, {2, 2}, {3, 2}, {1, 3}] do
      zeros = &reference(fn -> Nx.broadcast(plain(0, type), &1) end, [])
      eye = &reference(fn -> Nx.eye(&1, type: type) end, [])
      expected = {eye.(rows), zeros.({min(rows, columns)}), eye.(columns)}
      assert_gives(&LinAlg.svd/1, [zeros.({rows, columns})], expected)
    end
  end

  test "eigenvalues descend in magnitude, each with its own vector" do
    fun = fn a ->
      {values, vectors} = LinAlg.eigh(a)
      {values, Nx.take_diagonal(Nx.dot(vectors, [0], Nx.dot(a, vectors), [0]))}
    end

    for {type, bound} <- [f32: 2.0e-6, f64: 4.0e-15],
        {a, values} <- [
          {[[0, 2], [2, 3]], [4, -1]},
          {[[0, 2], [2, -3]], [-4, 1]},
          {[[1, 0, 0], [0, -3, 0], [0, 0, 2]], [-3, 2, 1]}
        ] do
      assert_near(fun, [plain(a, type)], {plain(values, type), plain(values, type)}, bound)
    end
  end

  test "1,500 normal draws of a narrow type are finite, and spread as they should be" do
    for type <- [:f16, :bf16],
        draws <- both(&elem(Nx.Random.normal(&1, shape: {1500}, type: type), 0), [key(42)]) do
      numbers = Nx.to_flat_list(draws)
      assert Enum.all?(numbers, &is_float/1)
      assert_in_delta Enum.sum_by(numbers, &(&1 * &1)) / 1500, 1, 0.15
    end
  end

  test "no multiply is contracted with an add or a subtract" do
    fun = fn a, b, x ->
      {Nx.add(Nx.multiply(a, x), Nx.multiply(b, x)),
       Nx.subtract(Nx.multiply(a, x), Nx.multiply(Nx.negate(b), x))}
    end

    for {type, a, x} <- [
          {:f32, 1.0e20, 1.0e10},
          {:f64, 1.0e200, 1.0e100},
          {:bf16, 1.0e20, 1.0e10},
          {:f16, 100.1, 10.1}
        ],
        fill <- [& &1, &List.duplicate(&1, 33)] do
      [a, b, x, zero] = for number <- [a, -a, x, 0], do: plain(fill.(number), type)
      assert_gives(fun, [a, b, x], {zero, zero})
    end
  end

  test "a cast to a narrower type and back is not optimised away" do
    for {wide, narrow, number} <- [
          {:f32, :bf16, 1.001},
          {:f32, :f16, 1.0001},
          {:f32, :f8, 1.1},
          {:f32, :f8_e4m3fn, 1.05},
          {:f64, :f32, 1 + 1.0e-9},
          {:f32, :s32, 1.5},
          {:s32, :u8, 257},
          {:s8, :u2, 5}
        ] do
      fun = &(&1 |> Nx.as_type(narrow) |> Nx.as_type(wide))
      assert_gives(fun, [plain(number, wide)], plain(1, wide))
    end
  end
end
