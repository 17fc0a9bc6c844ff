defmodule Rexla.DeferredTest do
  # With no compiler, a `defn`'s large ops wait to be fused. These tests read the device's memory.
  use Rexla.Case, async: false
  alias Nx.Defn.Composite
  alias Rexla.{Buffer, Client}

  @shape {128, 128}
  @bytes 128 * 128 * 4

  # ExUnit deepens the stack traces, in which the backend finds what the evaluator is doing.
  setup do
    depth = :erlang.system_flag(:backtrace_depth, 8)
    on_exit(fn -> :erlang.system_flag(:backtrace_depth, depth) end)
  end

  defp evaluate(fun, args), do: Nx.Defn.jit_apply(fun, args, compiler: Nx.Defn.Evaluator)
  defp input(seed, shape \\ @shape, type \\ :f32), do: moved(sample(shape, type, seed))
  defp moved(tensor), do: Nx.backend_copy(tensor, Rexla.Backend)
  defp bits(container), do: Composite.traverse(container, &{&1.type, Nx.to_binary(&1)})

  defp allocated do
    Rexla.Sweeper.collect(:holders)
    Client.synchronize(Client.fetch!())
    Client.get_memory_statistics(Client.fetch!()).allocated
  end

  test "deallocating a tensor frees it, though dead ops of a defn still hold it" do
    in_use = fn -> Client.get_memory_statistics(Client.fetch!()).allocated end
    before = allocated()
    x = Nx.iota({600, 600}, type: :f32, backend: Rexla.Backend)
    evaluate(&Nx.sum(Nx.negate(Nx.add(&1, &1))), [x])
    Nx.backend_deallocate(x)
    Client.synchronize(Client.fetch!())
    assert in_use.() - before < 600 * 600
  end

  defp extra_peak(fun) do
    before = allocated()
    Client.reset_peak_memory(Client.fetch!())
    result = fun.()
    {Client.get_memory_statistics(Client.fetch!()).peak - before, result}
  end

  defp doubled(x), do: x |> Nx.transpose() |> Nx.multiply(2)

  # The second result was an operand first, so it leaves the function still deferred.
  defp escaped(x) do
    {_, result} = evaluate(&then(doubled(&1), fn y -> {Nx.sum(y), y} end), [x])
    assert result.data.buffer.deferred
    result
  end

  defp softmax(x) do
    e = Nx.exp(Nx.subtract(x, Nx.reduce_max(x, axes: [-1], keep_axes: true)))
    Nx.multiply(Nx.divide(1, Nx.sum(e, axes: [-1], keep_axes: true)), e)
  end

  describe "values" do
    test "random programs give the bits of their ops run one at a time" do
      ops = [
        &Nx.add/2,
        &Nx.multiply/2,
        &Nx.select(Nx.greater(&1, &2), &2, 0.5),
        &Nx.subtract(Nx.transpose(&1), &2),
        &Nx.max(Nx.tanh(&1), Nx.reduce_max(&2, axes: [1], keep_axes: true)),
        &Nx.add(Nx.pow(&1, 3), Nx.pow(&2, 2)),
        &Nx.min(&1, Nx.broadcast(&2[[3, ..]], @shape)),
        &Nx.subtract(&1, Nx.as_type(Nx.iota(@shape, axis: 1), Nx.type(&2))),
        &Nx.reshape(Nx.concatenate([Nx.flatten(&1)[0..8191], Nx.flatten(&2)[0..8191]]), @shape),
        &Nx.add(
          Nx.bitcast(Nx.bitcast(&1, {:u, elem(&1.type, 1)}), &1.type),
          Nx.squeeze(Nx.new_axis(&2, 0))
        )
      ]

      for {seed, type} <- [{1, :f32}, {2, :bf16}, {3, :f32}] do
        :rand.seed(:exsss, seed)
        steps = for at <- 2..13, do: {Enum.random(ops), :rand.uniform(2), :rand.uniform(at)}

        fun = fn a, b ->
          steps
          |> Enum.reduce([a, b], fn {op, left, right}, values ->
            [
              op.(Enum.at(values, left - 1), Enum.at(values, right - 1)) |> Nx.clip(-9, 9)
              | values
            ]
          end)
          |> Enum.take_every(3)
          |> List.to_tuple()
        end

        args = [input(1, @shape, type), input(2, @shape, type)]
        assert bits(evaluate(fun, args)) == bits(apply(fun, args))
      end
    end

    test "with operands that are vectorized, on another backend or on the host" do
      fun = &Nx.sum(Nx.exp(Nx.add(doubled(&1), &2)), axes: [0])
      row = sample({128}, :f32)

      for x <- [input(1), Nx.vectorize(input(1, {2, 128, 128}), :x)],
          row <- [row, Nx.backend_copy(row, {Rexla.Backend, client: :host})],
          do: assert_close(evaluate(fun, [x, row]), Nx.backend_copy(fun.(x, row)))
    end

    test "a chain may be longer than one fused graph" do
      fun = &Enum.reduce(1..120, &1, fn _, x -> Nx.add(Nx.negate(x), &1) end)
      assert bits(evaluate(fun, [input(1)])) == bits(input(1))
    end
  end

  describe "memory" do
    test "broadcasts, transposes and chains of elementwise ops are not stored" do
      fun = &(&1 |> Nx.broadcast({8, 128, 128}) |> doubled() |> Nx.abs() |> Nx.sum())
      x = input(1)
      assert {peak, sum} = extra_peak(fn -> evaluate(fun, [x]) end)
      assert peak < @bytes
      assert bits(sum) == bits(fun.(x))
    end

    test "nor are the scores of an attention" do
      fun =
        &(&1
          |> Nx.dot([2], [0], &2, [2], [0])
          |> Nx.divide(4)
          |> softmax()
          |> Nx.dot([2], [0], &3, [1], [0]))

      args = for seed <- 1..3, do: input(seed, {2, 256, 16})
      assert {peak, found} = extra_peak(fn -> evaluate(fun, args) end)
      assert peak < 2 * 256 * 256 * 4 / 2
      assert Nx.to_number(Nx.all_close(found, apply(fun, args), atol: 2.0e-3)) == 1
    end

    @tag :host_only
    test "nor when its queries are a large product, and its rows are many" do
      fun = fn x, w, k ->
        weights = x |> Nx.dot(w) |> Nx.dot([1], k, [1]) |> Nx.add(Nx.iota({256})) |> softmax()
        Nx.dot(weights, k)
      end

      args = [input(1, {16_384, 2}), input(2, {2, 8}), input(3, {256, 8})]
      assert {peak, found} = extra_peak(fn -> evaluate(fun, args) end)
      assert peak < 16_384 * 256
      assert Nx.to_number(Nx.all_close(found, apply(fun, args), atol: 2.0e-3)) == 1
    end

    test "the gradient of an attention, which uses its weights again, is right" do
      loss = &(&1 |> Nx.dot([1], &2, [1]) |> softmax() |> Nx.dot(&2) |> Nx.sin() |> Nx.sum())
      fun = fn q, k -> Nx.Defn.grad({q, k}, fn {q, k} -> loss.(q, k) end) end
      args = for seed <- 1..2, do: Nx.divide(input(seed, {128, 8}), 2)
      Nx.Defn.default_options(precision: :highest)
      pairs = [evaluate(fun, args), Rexla.jit_apply(fun, args)] |> Enum.map(&Tuple.to_list/1)

      for {found, compiled} <- Enum.zip(pairs),
          do: assert(Nx.to_number(Nx.all_close(found, compiled, atol: 1.0e-5)) == 1)
    end

    test "a small result does not keep a large operand alive" do
      before = allocated()

      fun = fn a, b ->
        scores = Nx.dot(a, [1], b, [1])
        {max, part} = {Nx.reduce_max(scores, axes: [1], keep_axes: true), Nx.exp(scores)[0..63]}
        {Nx.sum(Nx.subtract(scores, max)), Nx.sum(Nx.negate(part)), max, part}
      end

      results = evaluate(fun, [input(1, {512, 64}), input(2, {512, 64})])
      assert allocated() - before < 64 * 512 * 4 + 8192
      assert tuple_size(results) == 4
    end

    test "a sum of many tensors does not hold them all" do
      fun = fn parts -> then(Enum.reduce(Tuple.to_list(parts), &Nx.add/2), &{Nx.sum(&1), &1}) end
      before = allocated()
      {_, total} = evaluate(fun, [List.to_tuple(for seed <- 1..12, do: input(seed))])
      assert allocated() - before <= 4 * @bytes + 1024
      assert Nx.shape(total) == @shape
    end

    test "a function's own results are stored when it returns" do
      for container <- [& &1, &{Nx.sum(&2), &1}, &%{a: {&1}}] do
        fun =
          &if(is_function(container, 1),
            do: container.(doubled(&1)),
            else: container.(doubled(&1), &1)
          )

        for leaf <- Composite.flatten_list([evaluate(fun, [input(1)])]),
            do: refute(leaf.data.buffer.deferred)
      end
    end
  end

  describe "a tensor that leaves its function deferred" do
    setup do
      %{x: input(1), expected: bits(doubled(input(1)))}
    end

    test "works wherever another does", %{x: x, expected: expected} do
      table = :ets.new(__MODULE__, [:public])
      spec = {{:f, 32}, @shape}
      same = Rexla.Executable.compile([{[{:parameter, [], [], spec}], [0]}])
      wrap = &Rexla.Backend.wrap(x, &1)

      for use <- [
            & &1,
            &Nx.add(&1, Nx.multiply(&1, 0)),
            &Nx.reshape(&1, {:auto}),
            &Nx.take(&1, Nx.iota({128})),
            &Nx.backend_transfer/1,
            &Nx.backend_copy(&1, {Rexla.Backend, client: :host}),
            &Rexla.jit_apply(fn y -> y end, [&1]),
            &Rexla.jit_apply(fn y -> y end, [&1], lazy_transfers: :always),
            &evaluate(fn y -> Nx.negate(Nx.negate(y)) end, [&1]),
            &Task.await(Task.async(fn -> Nx.backend_copy(&1) end)),
            &(:ets.insert(table, {1, &1}) && :ets.lookup_element(table, 1, 2)),
            &Nx.deserialize(Nx.serialize(&1)),
            &wrap.(Buffer.copy(&1.data.buffer)),
            &wrap.(hd(Rexla.Executable.run(same, [&1.data.buffer])))
          ],
          do: assert(bits(use.(escaped(x))) == expected)

      assert inspect(escaped(x)) == inspect(doubled(x))
    end

    test "outlives the deallocation and the donation of its operand", %{x: x, expected: expected} do
      {first, y} = {escaped(x), input(1)}
      second = escaped(y)
      assert Nx.backend_deallocate(x) == :ok

      update =
        Rexla.Executable.compile("""
        graph main(%a: f32[128,128]) {
          %b = negate %a
          return %b
        }
        """)

      Rexla.Executable.run(update, [y.data.buffer], donate: [0])
      assert {bits(first), bits(second)} == {expected, expected}
    end

    test "can be deallocated, which computes nothing and lets go of its operand", %{x: x} do
      y = escaped(x)
      Nx.backend_deallocate(x)
      before = allocated()
      assert {peak, :ok} = extra_peak(fn -> Nx.backend_deallocate(y) end)
      assert peak < 1024 and before - allocated() >= @bytes
      assert Nx.backend_deallocate(y) == :already_deallocated

      for use <- [
            &Nx.to_binary/1,
            &Nx.exp/1,
            &Rexla.jit_apply(fn y -> Nx.exp(y) end, [&1]),
            &escaped/1
          ],
          do:
            assert_raise(ArgumentError, ~r/f32\[128\]\[128\]\) has been deallocated/, fn ->
              use.(y)
            end)
    end

    test "is stored once for all processes, and then lets go of its operand", %{x: x} do
      y = escaped(x)
      Nx.backend_deallocate(x)
      before = allocated()
      addresses = Task.async_stream(1..4, fn _ -> Nx.to_pointer(y).address end)
      assert Enum.uniq(addresses) == [ok: Nx.to_pointer(y).address]
      assert allocated() <= before
      assert Nx.shape(y) == @shape
    end

    test "is not deferred under :checks, which see each op", %{x: x} do
      Nx.default_backend({Rexla.Backend, checks: [:nan]})
      error = catch_error(evaluate(&Nx.sum(Nx.abs(Nx.log(doubled(&1)))), [x]))
      assert Exception.message(error) =~ "log"
    end

    test "is stored when a second function uses it", %{x: x} do
      y = escaped(x)
      assert {peak, _} = extra_peak(fn -> evaluate(&Nx.sum/1, [y]) end)
      assert peak >= @bytes
      assert {peak, _} = extra_peak(fn -> Nx.to_pointer(y) end)
      assert peak == 0
    end
  end

  @tag skip: :os.type() != {:unix, :linux}
  test "borrowed memory is read at once, since its owner may change it later" do
    # The code of one of the VM's own libraries.
    [start | _] =
      for [_, from, to] <-
            Regex.scan(~r/^(\w+)-(\w+) r-xp .*\.so/m, File.read!("/proc/self/maps")),
          String.to_integer(to, 16) - String.to_integer(from, 16) >= @bytes,
          do: String.to_integer(from, 16)

    pointer = %Nx.Pointer{kind: :local, address: start, data_size: @bytes}
    x = Nx.from_pointer({Rexla.Backend, client: :host}, pointer, {:u, 32}, @shape)
    {_, y} = evaluate(&then(Nx.transpose(&1), fn y -> {Nx.sum(y), y} end), [x])
    refute y.data.buffer.deferred
  end
end
