defmodule Rexla.ComplexTest do
  use Rexla.Case, async: true

  test "parts, conjugates, magnitudes and phases" do
    fun = &{Nx.real(&1), Nx.imag(&1), Nx.conjugate(&1), Nx.abs(&1), Nx.phase(&1)}
    for a <- [complex_sample({5}, :c128), sample({5}, :s8)], do: assert_agrees(fun, [a])
  end

  test "arithmetic with real operands and constants" do
    fun = fn a, b ->
      {Nx.add(a, b), Nx.multiply(a, Complex.new(0.5, -2)), Nx.divide(b, a), Nx.complex(b, 2),
       Nx.broadcast(Nx.tensor(Complex.new(1, 2)), {2}), Nx.as_type(a, :s32), Nx.cbrt(a)}
    end

    assert_agrees(fun, [plain([Complex.new(1.5, 2), Complex.new(-3, 0.25)]), plain([2, -1])])
  end

  test "sign is the direction, and atan2 is an arctangent off the real line too" do
    a = plain([Complex.new(3, -4), 0, -2])
    assert_gives(&Nx.sign/1, [a], plain([Complex.new(0.6, -0.8), 0, -1]))
    expected = plain([Complex.new(1.3112233, -0.31042828), 0, -:math.pi() / 4])
    assert_gives(&Nx.atan2(&1, 2), [a], expected)
  end

  test "tests of complex values" do
    a = plain([Complex.new(0, 1), 0, 2 ** 24, Complex.new(1, :nan), Complex.new(0, :infinity)])
    b = plain([0, 0, 2 ** 24 + 1, 1, 0])
    fun = &{Nx.equal(&1, &2), Nx.logical_not(&1), Nx.is_nan(&1), Nx.is_infinity(&1)}
    expected = [[0, 1, 0, 0, 0], [0, 1, 0, 0, 0], [0, 0, 0, 1, 0], [0, 0, 0, 0, 1]]
    assert_gives(fun, [a, b], expected |> Enum.map(&plain(&1, :u8)) |> List.to_tuple())
  end

  test "movement, reductions, windows and products" do
    fun = fn a, b ->
      {Nx.pad(Nx.transpose(a), Complex.new(1, 1), [{1, 0, 0}, {0, 0, 1}]),
       Nx.select(b, a, Nx.eye(a.shape, type: a.type)), Nx.sum(a, axes: [0]), Nx.product(a),
       Nx.window_sum(a, {2, 2}, padding: :same), Nx.dot(a, [1], b, [1]),
       Nx.conv(Nx.new_axis(a, 0), Nx.new_axis(a[[.., 0..1]], 0)),
       Nx.take_along_axis(a, Nx.tensor([[1, 0, 1]]))}
    end

    assert_near(fun, [complex_sample({2, 3}, :c64), sample({2, 3}, :f32)], 1.0e-5)
  end

  test "fft and ifft, cut and filled, of real and complex tensors" do
    for {a, opts, bound} <- [
          {complex_sample({2, 8}, :c64), [], 1.0e-5},
          {sample({7, 2}, :f64), [axis: 0], 1.0e-9},
          {sample({2, 5}, :s8), [length: 12], 1.0e-4},
          {sample({9}, :f16), [length: 3], 1.0e-5}
        ] do
      assert_near(&{Nx.fft(&1, opts), Nx.ifft(&1, opts)}, [a], bound)
    end
  end

  test "the transforms that Nx builds on fft, and a gradient through one" do
    a = sample({2, 4}, :f32)
    assert_near(&{Nx.fft2(&1), Nx.irfft(Nx.rfft(&1))}, [a], 1.0e-5)
    assert_near(&Nx.Defn.grad(&1, fn a -> Nx.sum(Nx.real(Nx.fft(Nx.sin(a)))) end), [a], 1.0e-5)
  end
end
