defmodule Rexla.BackendTest do
  # One test changes the application's environment, and another counts cache entries.
  use Rexla.Case, async: false

  defp platform(tensor), do: tensor.data.buffer.client.platform

  test "operands on the binary backend may be in any position" do
    {a, b} = {plain([1, 2]), Nx.tensor([10, 30])}
    assert_close(Nx.subtract(a, b), plain([-9, -28]))
    assert_close(Nx.subtract(b, a), plain([9, 28]))
    assert_close(Nx.select(plain([1, 0]), a, b), plain([1, 30]))
    assert_close(Nx.concatenate([a, b, a]), plain([1, 2, 10, 30, 1, 2]))
    assert_close(Nx.take(a, Nx.tensor([1, 1])), plain([2, 2]))
    assert_close(Nx.put_slice(b, [plain(1)], plain([7])), plain([10, 7]))
  end

  test "a tensor stays on the client that it was made on" do
    a = Nx.iota({3}, backend: {Rexla.Backend, client: :host})
    assert platform(a |> Nx.exp() |> Nx.cumulative_sum() |> Nx.reshape({3, 1})) == :host

    assert Nx.Defn.to_backend(compiler: Rexla, client: :host) ==
             {Rexla.Backend, client: :host, device_id: 0}
  end

  test "a transfer frees its source, and leaves reshapes and copies alone" do
    a = Nx.tensor([1, 2])
    assert Nx.backend_transfer(a, Rexla.Backend) == a
    {view, copy} = {Nx.reshape(a, {2, 1}), Nx.backend_copy(a, Rexla.Backend)}
    assert Nx.backend_transfer(a) == plain([1, 2])
    assert Nx.backend_deallocate(a) == :already_deallocated
    assert_raise ArgumentError, ~r/deallocated/, fn -> Nx.add(a, 1) end
    assert inspect(a) =~ ~r/s32\[2\]\n  \(unreadable: .*deallocated/
    assert_close({view, copy}, {plain([[1], [2]]), plain([1, 2])})
  end

  test "scalars and slice starts are not compiled in" do
    a = Nx.iota({50, 3})
    use_row = &Nx.put_slice(a, [&1, 0], Nx.multiply(Nx.slice(a, [&1, 0], [1, 3]), &1))
    use_row.(0)
    entries = :ets.info(:rexla_eager, :size)
    assert Nx.to_flat_list(use_row.(7)[7..7]) == [147, 154, 161]
    assert :ets.info(:rexla_eager, :size) == entries
  end

  test "a process's recent ops tell apart all that changes a result, and are bounded" do
    operands =
      for type <- [:u8, :s32, :f32],
          shape <- [{}, {2}, {1, 2}, {2, 1}, {17}],
          do: sample(shape, type)

    vectorized = Nx.vectorize(sample({3, 2}, :f32), :batch)

    for _ <- 1..2, x <- [vectorized | operands], _ <- 1..2 do
      here = Nx.backend_copy(x, Rexla.Backend)

      for op <- [
            &Nx.subtract(&1, 3),
            &Nx.subtract(3, &1),
            &Nx.subtract(&1, x),
            &Nx.as_type(&1, :f64),
            &Nx.sum(&1, axes: Enum.take(Nx.axes(&1), 1)),
            &Nx.sum(&1, axes: Enum.take(Nx.axes(&1), -1))
          ] do
        assert_close(op.(here), Nx.with_default_backend(Nx.BinaryBackend, fn -> op.(x) end))
      end
    end

    assert length(Process.get(Rexla.Recent).subtract) == 8
  end

  test "inspect honours the limit, and shows the device unless told not to" do
    a = Nx.iota({1000})
    assert inspect(a, limit: 2) == "#Nx.Tensor<\n  s32[1000]\n  [0, 1, ...]\n>"
    assert inspect(a, limit: :infinity) =~ "998, 999]"

    configure(:add_backend_on_inspect, true)
    assert inspect(a, limit: 2) =~ "s32[1000]\n  Rexla.Backend<#{platform(a)}:0>\n  [0, 1, ...]"
  end

  test "every callback that computes has a lowering" do
    own = ~w(init constant from_binary to_binary inspect backend_copy backend_transfer
             backend_deallocate to_batched from_pointer to_pointer block)a

    lowered =
      for module <- [Elementwise, Movement, Contraction, General],
          op <- Module.concat(Rexla.Lowering, module).ops(),
          do: op

    assert Keyword.keys(Nx.Backend.behaviour_info(:callbacks)) -- (own ++ lowered) == []
  end

  test "a mistyped client is refused when the backend is set" do
    assert_raise ArgumentError, ~r/one of :host, :cuda/, fn ->
      Nx.default_backend({Rexla.Backend, client: :cpu})
    end

    assert_raise ArgumentError, ~r/unknown option :device.* :client, :device_id/, fn ->
      Nx.default_backend({Rexla.Backend, device: 1})
    end
  end
end
