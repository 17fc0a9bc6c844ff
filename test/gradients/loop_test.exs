for name <- ~w(differences loops), do: Code.require_file("#{name}.exs", __DIR__)

defmodule Rexla.Gradients.LoopTest do
  use Rexla.Case, async: true

  import Nx.Defn
  import Rexla.Gradients.Differences, only: [random: 1, random: 3]
  alias Rexla.Gradients.{Differences, Loops}
  alias Rexla.Idioms.LoopGradient

  setup do
    :rand.seed(:exsss, 1)
    %{args: [random({3}), random({3, 3})]}
  end

  defn cube(a) do
    {x, _, _} = while {x = 1.0, a, i = 0}, i < 3, do: {x * a, a, i + 1}
    x
  end

  defn power(a), do: elem(while({x = a, a}, _ <- 1..2, do: {x * a, a}), 0)

  defp check(fun, args, opts \\ []), do: Differences.check(&apply(fun, &1), args, opts)
  defp slope(fun), do: &Nx.Defn.grad(&1, fun)

  test "the first three derivatives of a cube" do
    assert_close(Rexla.jit_apply(slope(&cube/1), [2.0]), plain(12.0))

    assert_close(
      Rexla.jit_apply(&value_and_grad(&1, fn a -> cube(a) end), [3.0]),
      {plain(27.0), plain(27.0)}
    )

    assert_close(Rexla.jit_apply(slope(slope(&cube/1)), [5.0]), plain(30.0))
    assert_close(Rexla.jit_apply(slope(slope(slope(&cube/1))), [5.0]), plain(6.0))
  end

  test "a gradient for an integer" do
    assert_close(Rexla.jit_apply(slope(&cube/1), [2]), plain(12.0))
  end

  test "an f64 gradient has the digits of f64" do
    gradient = Rexla.jit_apply(slope(&power(Nx.sin(&1))), [plain(0.7, :f64)])
    assert_close(gradient, plain(3 * :math.sin(0.7) ** 2 * :math.cos(0.7), :f64))
  end

  for name <- Loops.names() do
    test "the gradient of #{name} agrees with differences", %{args: args} do
      assert check(&Loops.unquote(name)(&1, &2), args) == :ok
    end
  end

  describe "equals the unrolled loop's gradient" do
    defn noisy(x, opts) do
      {x, _} =
        while {x, key = Nx.Random.key(1)}, _ <- 1..3, unroll: opts[:unroll] do
          {noise, key} = Nx.Random.uniform(key, shape: Nx.shape(x), type: Nx.type(x))
          {Nx.sin(x + Nx.reverse(x) * noise), key}
        end

      x
    end

    defn named(x, opts) do
      while x = Nx.rename(x, [:place]), _ <- 1..3, unroll: opts[:unroll] do
        largest = stop_grad(Nx.reduce(x, 0, &Nx.max/2))
        Nx.cumulative_sum(Nx.sin(x + largest), axis: :place)
      end
    end

    defn many(x, opts) do
      state =
        while state = spread(x), _ <- 1..3, unroll: opts[:unroll] do
          shift(state)
        end

      state[1] * state[40]
    end

    deftransformp spread(x), do: Map.new(1..40, &{&1, Nx.add(x, &1 / 40)})

    deftransformp shift(state),
      do: Map.new(state, fn {k, x} -> {k, Nx.sin(Nx.multiply(x, state[rem(k, 40) + 1]))} end)

    for {name, type, bound} <- [
          {:noisy, :f32, 1.0e-6},
          {:noisy, :bf16, 0.03},
          {:named, :f32, 1.0e-5},
          {:many, :f32, 1.0e-6}
        ] do
      test "for #{name} state of #{type}" do
        [found, expected] =
          for unroll <- [false, true] do
            fun = slope(&Nx.sum(unquote(name)(&1, unroll: unroll)))
            Nx.to_list(Rexla.jit_apply(fun, [plain([0.25, -0.5, 0.75], unquote(type))]))
          end

        for {a, b} <- Enum.zip(found, expected), do: assert_in_delta(a, b, unquote(bound))
      end
    end
  end

  describe "second derivatives" do
    defn steepness(x, w, opts) do
      grad({x, w}, fn {x, w} -> Nx.sum(Nx.sin(opts[:of].(x, w))) end) |> elem(0)
    end

    for name <-
          ~w(counted generator until_large one_tensor nested triangular in_place guarded custom_rule
             until_still)a do
      test "of #{name}", %{args: args} do
        assert check(&steepness(&1, &2, of: fn x, w -> Loops.unquote(name)(x, w) end), args) ==
                 :ok
      end
    end

    test "through a gradient that a loop takes", %{args: args} do
      assert check(&Loops.descent/2, args) == :ok
    end
  end

  describe "checkpoints" do
    defn rotate(x, w, opts) do
      {x, _} = while {x, w}, _ <- 1..opts[:count], do: {turn(x, w), w}
      x
    end

    defn rotate_until(x, w, opts) do
      {x, _, _} = while {x, w, t = 0.0}, t < opts[:count], do: {turn(x, w), w, t + 1}
      x
    end

    defnp turn(x, w), do: x + Nx.sin(Nx.dot(w, x)) / 64

    defp within(bytes),
      do: [rewrite: &LoopGradient.rewrite(&1, &1, %{known: bytes, unknown: bytes})]

    test "serve segments of any length, and more of them than there are slots", %{args: args} do
      for {count, bytes} <- [{1, 1}, {17, 1}, {40, 1}, {10, 150}, {12, 150}] do
        assert check(&rotate(&1, &2, count: count), args, within(bytes)) == :ok
        assert check(&rotate_until(&1, &2, count: count), args, within(bytes)) == :ok
      end
    end

    test "serve nested loops and buffers", %{args: args} do
      for fun <- [&Loops.triangular/2, &Loops.in_place/2, &Loops.scan/2],
          do: assert(check(fun, args, within(1)) == :ok)
    end

    @tag :host_only
    test "serve thousands of iterations", %{args: args} do
      assert check(&rotate_until(&1, &2, count: 2500), args) == :ok
      assert check(&rotate(&1, &2, count: 1200), args, within(1)) == :ok
    end
  end

  describe "a recurrent layer wide enough to record its products" do
    defn layer(inputs, w) do
      {h, _} =
        while {h = inputs[0], w}, x <- inputs do
          gate = Nx.sigmoid(Nx.dot(x, w) - Nx.dot(h, [1], w, [1]) + 0.5)
          other = if Nx.sum(x) > 0, do: Nx.dot(h, w), else: h
          {gate * Nx.tanh(Nx.dot(gate, w) + other), w}
        end

      h
    end

    defn stacked(inputs, w) do
      h = layer(inputs, w)
      layer(inputs + h, w) * h
    end

    setup do: %{args: [random({4, 2, 17}), random({17, 17}, -0.25, 0.25)]}

    test "has first and second derivatives that agree with differences", %{args: args} do
      assert check(&stacked/2, args) == :ok
      assert check(&steepness(&1, &2, of: fn x, w -> layer(x, w) end), args) == :ok
    end

    test "has the same value beside its gradient", %{args: args} do
      both = &value_and_grad(&2, fn w -> stacked(&1, w) end, fn h -> Nx.sum(h) end)
      assert_close(elem(Rexla.jit_apply(both, args), 0), Rexla.jit_apply(&stacked/2, args))
    end
  end

  describe "cost" do
    defn recurrence(inputs, w) do
      {_, _, _, out} =
        while {h = inputs[0], w, inputs, out = 0 * inputs},
              i <- 0..(Nx.axis_size(inputs, 0) - 1) do
          h = Nx.tanh(Nx.dot(w, h) + inputs[i] + out[i - 1])
          {h, w, inputs, Nx.put_slice(out, [i, 0], Nx.new_axis(h, 0))}
        end

      Nx.sum(out * out)
    end

    defp explain_gradient(fun, shapes) do
      args = shapes |> Enum.map(&Nx.template(&1, :f32)) |> List.to_tuple()
      Rexla.explain(slope(&apply(fun, Tuple.to_list(&1))), [args])
    end

    test "an iteration neither stores nor copies nor visits the whole sequence or the weights" do
      sequence = 4096 * 64 * 4
      squares = fn loop -> &Nx.sum(Nx.pow(loop.(&1, &2), 2)) end

      for explanation <- [
            explain_gradient(&recurrence/2, [{4096, 64}, {64, 64}]),
            explain_gradient(squares.(&Loops.masked_scan/2), [{64}, {4096, 64}]),
            explain_gradient(squares.(&Loops.nested_scan/2), [{64}, {4096, 64}])
          ] do
        assert explanation.peak_bytes < 10 * sequence
        assert explanation.bytes_copied_in_loops < sequence / 16

        # A scatter is said to write its whole result, even in place.
        for kernel <- explanation.kernels,
            kernel.launches_in_loops > 0 and kernel.skeleton != "routine",
            do: assert(kernel.bytes_written < sequence / 16)
      end
    end

    test "a product runs once forward and once backward, and the weights' gradient after the loop" do
      args = {Nx.template({100, 64}, :f32), Nx.template({64, 64}, :f32)}
      both = &value_and_grad(&1, fn {inputs, w} -> recurrence(inputs, w) end)
      products = Enum.filter(Rexla.explain(both, [args]).kernels, &("dot" in &1.ops))
      assert Enum.sum_by(products, & &1.launches_in_loops) == 2
      assert Enum.sum_by(products, & &1.launches) == 3
    end

    test "states that do not fit are not all stored" do
      fun = &Nx.sum(rotate(&1, &2, count: 100_000))
      assert explain_gradient(fun, [{64, 1024}, {64, 64}]).peak_bytes < 300 * 1024 * 1024
    end
  end

  describe "hooks" do
    defn watched(a) do
      {x, _} =
        while {x = 1.0, a}, hook(x, :test) < 5 do
          {x, a} = while {x, a}, _ <- 1..1, do: hook({x * a, a}, :inner)
          y = hook(x, :forward)
          {custom_grad(y, [y], &[hook(&1 + 0 * y, :backward)]), a}
        end

      x * x
    end

    defp calls(fun) do
      test = self()
      report = fn name -> &send(test, {name, Nx.to_number(hd(Rexla.Tree.leaves(&1)))}) end
      hooks = Map.new([:test, :inner, :forward, :backward], &{&1, report.(&1)})
      Rexla.jit_apply(fun, [2.0], hooks: hooks)
      send(test, :done)

      Stream.repeatedly(fn -> receive(do: (message -> message)) end)
      |> Enum.take_while(&(&1 != :done))
      |> Enum.group_by(&elem(&1, 0), &elem(&1, 1))
    end

    test "are called once for each iteration" do
      forward = calls(&watched/1)
      assert forward.forward == [2.0, 4.0, 8.0]
      assert calls(slope(&watched/1)) == Map.put(forward, :backward, [16.0, 32.0, 64.0])
    end

    defn logged(a) do
      {x, _} = while {x = 1.0, a}, _ <- 1..3, do: {hook(x * a, :forward), a}
      x
    end

    test "are called once whether or not the loop's value is used" do
      for fun <- [
            slope(&logged/1),
            &value_and_grad(&1, fn a -> logged(a) end),
            slope(slope(&logged/1))
          ],
          do: assert(calls(fun) == %{forward: [2.0, 4.0, 8.0]})
    end
  end

  describe "a loop in a branch" do
    defn doublings(x) do
      if x > 0, do: while(x, x < 10, do: hook(2 * x, :forward)) ** 2, else: 3 * x
    end

    test "is not run for the gradient unless the branch is taken" do
      both = &value_and_grad(&1, fn x -> doublings(x) end)
      assert_close(Rexla.jit_apply(both, [-1.0]), {plain(-3.0), plain(3.0)})
      assert_close(Rexla.jit_apply(both, [2.0]), {plain(256.0), plain(256.0)})
      assert calls(both) == %{forward: [4.0, 8.0, 16.0]}
    end
  end

  describe "a loop that a user wrote" do
    # Node for node what Nx writes for the gradient of `cube/1`.
    defn imitation(a) do
      {_, _, _, _, result, _} =
        while {x = 1.0, a, i = 0, gx = 1.0, ga = 0.0, gi = 0.0}, i < 3 do
          {x * a, a, i + 1, gx * a, gx * x + ga, gi}
        end

      result
    end

    defn tangent(a) do
      {_, _, _, result, _, _} =
        while {x = 1.0, a, i = 0, dx = 0.0, da = 1.0, di = 0.0}, i < 3 do
          {x * a, a, i + 1, dx * a + x * da, da, di}
        end

      result
    end

    defn halvings(a), do: elem(while({a, n = 0.0}, a > 0.1, do: {a / 2, n + 1}), 1)

    test "runs as written, alone, beside a gradient and under one" do
      for {fun, value, derivative} <- [
            {&imitation/1, 21.0, 36.0},
            {&tangent/1, 12.0, 12.0},
            {&halvings/1, 5.0, 0.0}
          ] do
        assert_close(Rexla.jit_apply(fun, [2.0]), plain(value))

        beside = &{fun.(&1), slope(fn a -> cube(a) end).(&1)}
        assert_close(Rexla.jit_apply(beside, [2.0]), {plain(value), plain(12.0)})

        under = Rexla.jit_apply(&value_and_grad(&1, fun), [2.0])
        assert_close(under, {plain(value), plain(derivative)})
      end
    end
  end

  test "complex state whose gradient Nx has typed as real raises, with the remedy" do
    fun = fn z -> z |> Loops.generator(Nx.eye(3)) |> Nx.real() |> Nx.sum() end

    assert_raise ArgumentError, ~r/complex state.*unroll: true/, fn ->
      Rexla.jit_apply(slope(fun), [complex_sample({3}, :c64)])
    end
  end
end
