Code.require_file("support.exs", __DIR__)

defmodule Rexla.Models.AxonQuantizationTest do
  use ExUnit.Case, async: true

  import Rexla.Models

  @compile {:no_warn_undefined, [Axon, Axon.Quantization]}
  @moduletag :axon

  defp network(width) do
    Axon.input("x") |> Axon.dense(width, activation: :relu) |> Axon.dense(width, use_bias: false)
  end

  test "weights are rounded as the reference rounds them, and give its results" do
    x = random({2, 3, 20}, :x)
    params = params(network(24), x)
    quantize = &Axon.Quantization.quantize(network(24), &1)

    {model, found} = quantize.(Nx.backend_copy(params, Rexla.Backend))
    {_model, reference} = Rexla.Case.reference(quantize, [params])

    [kernel, expected_kernel] =
      for state <- [found, reference], do: state.data["dense_0"]["kernel"]

    assert %{type: {:s, 8}, data: %Rexla.Backend{}} = kernel.value
    assert_within(kernel, expected_kernel, 1.0e-6)

    {_init, predict} = Axon.build(model)
    assert_within(compiled(predict, [found, x]), expected(predict, [reference, x]), 1.0e-5)
  end

  test "int8 weights are widened inside the product, for one row or many" do
    width = 1024
    model = Axon.Quantization.quantize_model(network(width))
    {_init, predict} = Axon.build(model)

    for rows <- [1, 4, 64], type <- [:f32, :bf16] do
      x = Nx.template({rows, width}, type)
      args = [templates(model, x), x]

      # The plan has no room for even an int8 copy of one layer.
      assert %{launches: 2, peak_bytes: peak} = Rexla.explain(predict, args)
      assert peak < width * width
    end
  end
end
