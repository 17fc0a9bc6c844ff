defmodule Rexla.AxonTest do
  use Rexla.Case, async: true

  @moduletag :axon
  @compile {:no_warn_undefined, [Axon, Axon.ModelState]}

  defp layer(:softmax, input), do: Axon.softmax(input)
  defp layer(:layer_norm, input), do: Axon.layer_norm(input)
  defp layer(:dense_gelu, input), do: Axon.dense(input, 24, activation: :gelu)

  for name <- [:softmax, :layer_norm, :dense_gelu] do
    test "#{name} is one kernel on each client, and agrees with the reference" do
      {init, predict} = unquote(name) |> layer(Axon.input("x")) |> Axon.build(seed: 1)
      input = sample({2, 5, 16}, :f32)
      state = Rexla.jit_apply(init, [input, Axon.ModelState.empty()])

      for shape <- [{2, 5, 16}, {8, 128, 16}] do
        args = [state, Nx.template(shape, :f32)]
        assert %{kernels: [_], launches: 1} = Rexla.explain(predict, args)
        assert %{kernels: [_], launches: 1} = Rexla.explain(predict, args, client: :host)
        assert [_] = Rexla.to_ptx(predict, args)
      end

      expected = reference(predict, [Nx.backend_copy(state, Nx.BinaryBackend), input])
      found = Nx.backend_transfer(Rexla.jit_apply(predict, [state, input]))
      assert Nx.to_number(Nx.all_close(found, expected, atol: 1.0e-6, rtol: 1.0e-5)) == 1
    end
  end
end
