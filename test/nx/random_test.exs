defmodule Rexla.RandomTest do
  use Rexla.Case, async: true

  defp key, do: reference(&Nx.Random.key/1, [42])

  test "uniform and normal take at most three kernels, at odd sizes too" do
    for op <- [:uniform, :normal], shape <- [{1024}, {33, 7}, {}], type <- [:f32, :bf16, :f64] do
      explanation =
        Rexla.explain(&apply(Nx.Random, op, [&1, [shape: shape, type: type]]), [key()])

      assert explanation.launches <= 3, "#{op} of #{type} #{inspect(shape)}: #{explanation}"
    end
  end

  test "split, randint and uniform have the reference's bits" do
    fun = fn key ->
      {integers, key} = Nx.Random.randint(key, -5, 1000, shape: {5})
      {floats, key} = Nx.Random.uniform(key, shape: {3, 3})
      {integers, Nx.bitcast(floats, :u32), Nx.Random.split(key, parts: 3)}
    end

    assert_close(Rexla.jit_apply(fun, [key()]), reference(fun, [key()]))
  end
end
