defmodule Rexla.FreedTest do
  use Rexla.Case, async: true
  alias Rexla.{Buffer, Executable, NamedLayers}

  defp deallocated(shape \\ {2, 3}), do: tap(Nx.iota(shape, type: :f32), &Nx.backend_deallocate/1)

  defp donated do
    tensor = Nx.iota({2, 3}, type: :f32)
    Executable.run(sum(), [tensor.data.buffer, tensor.data.buffer], donate: [0])
    tensor
  end

  defp sum,
    do:
      Executable.compile(
        "graph main(%x: f32[2,3], %y: f32[2,3]) {\n%z = add %x, %y\nreturn %z\n}"
      )

  # Gives `use` a tensor of each kind.
  defp assert_named(name, use) do
    for {tensor, fate} <- [{deallocated(), "deallocated"}, {donated(), "donated"}] do
      error = assert_raise ArgumentError, fn -> use.(tensor) end

      assert String.starts_with?(error.message, "#{name} (f32[2][3]) has been #{fate}"),
             error.message
    end
  end

  setup do: %{good: Nx.iota({2, 3}, type: :f32)}

  test "an eager op names its operand", %{good: good} do
    assert_named("argument 2 of add", &Nx.add(good, &1))
    assert_named("argument 1 of subtract", &Nx.subtract(&1, &1))
    assert_named("argument 2 of dot", &Nx.dot(Nx.iota({4, 2}, type: :f32), &1))
    assert_named("argument 3 of put_slice", &Nx.put_slice(Nx.iota({4, 4}), [1, 1], &1))
    assert_named("argument 1[2] of concatenate", &Nx.concatenate([good, good, &1]))
    assert_named("argument 1 of reshape", &Nx.reshape(&1, {6}))
    assert_named("argument 1 of transpose", &Nx.transpose/1)
    assert_named("argument 1 of broadcast", &Nx.broadcast(&1, {4, 2, 3}))
    assert_named("argument 1 of cumulative_sum", &Nx.cumulative_sum/1)
    assert_named("argument 1 of reduce", &Nx.reduce(&1, 0, fn x, y -> Nx.add(x, y) end))
  end

  test "a function names the path to the tensor", %{good: good} do
    total = fn x, {_unused, state} -> Nx.add(x, state.layers["dense"].kernel) end

    args =
      &[good, {deallocated({5}), %NamedLayers{layers: %{"dense" => %{kernel: &1}}, name: "net"}}]

    name = ~s(argument 2[1].layers["dense"][:kernel])

    assert_named(name, &Rexla.jit_apply(total, args.(&1)))
    assert_named(name, &Rexla.jit_apply(total, args.(&1), lazy_transfers: :always))
    assert_named(name, &apply(Rexla.compile(total, args.(good)), args.(&1)))
  end

  test "lists and functions count as arguments" do
    apply = fn opts, fun, x -> fun.(x, opts) end

    assert_named(
      "argument 3",
      &Rexla.jit_apply(apply, [[axes: [0]], fn x, o -> Nx.sum(x, o) end, &1])
    )
  end

  test "captured tensors and the results of callbacks", %{good: good} do
    capture = &Rexla.jit_apply(fn x -> Nx.add(x, Nx.backend_copy(&1, Nx.Defn.Expr)) end, [good])
    assert_named("the tensor that is captured", capture)

    assert_named("a result of a runtime_call", fn tensor ->
      template = Nx.to_template(tensor)
      Rexla.jit_apply(&Nx.runtime_call(template, &1, [], fn _, _ -> tensor end), [good])
    end)
  end

  test "reads and transfers" do
    assert_named("the tensor to read", &Nx.to_binary/1)
    assert_named("the tensor to read", &Nx.to_list/1)
    assert_named("the tensor to copy", &Nx.backend_transfer/1)
    assert_named("the tensor to copy", &Nx.backend_copy(&1, {Rexla.Backend, client: :host}))
    assert_named("the tensor to copy", &Buffer.copy(&1.data.buffer))
    assert_named("the tensor to transfer", &Nx.backend_transfer(&1, Rexla.Backend))
    assert_named("the tensor to point to", &Nx.to_pointer/1)
  end

  test "an executable counts from 0, as its option :donate does", %{good: good} do
    assert_named("argument 1", &Executable.run(sum(), [good.data.buffer, &1.data.buffer]))

    calling =
      Executable.compile("""
      graph main(%x: f32[2,3]) {
        %call = host_call %x id=7 results=[f32[2,3]]
        %y = result %call index=0
        return %y
      }
      """)

    run = &Executable.run(calling, [Nx.iota({2, 3}, type: :f32).data.buffer], &1)
    answer = &[donate: [0], callbacks: %{7 => fn _ -> [&1.data.buffer] end}]
    assert_named("result 0 of host call 7", &run.(answer.(&1)))

    # The argument that this run has consumed is not blamed for an error inside its callback.
    inside = &[donate: [0], callbacks: %{7 => fn _ -> Nx.negate(&1) end}]
    assert_named("argument 1 of negate", &run.(inside.(&1)))
  end

  test "deallocating a donated tensor does not change its story" do
    tensor = donated()
    assert Nx.backend_deallocate(tensor) == :already_deallocated
    assert_raise ArgumentError, ~r/has been donated/, fn -> Nx.to_binary(tensor) end
  end
end
