Code.require_file("support.exs", __DIR__)

defmodule Rexla.Models.ChecksTest do
  use ExUnit.Case, async: true

  import Rexla.Case, only: [plain: 2]
  import Rexla.Models

  @compile {:no_warn_undefined, Bumblebee}
  @moduletag :bumblebee
  @moduletag :host_only

  @checks [checks: [:nan, :bounds]]

  test "sampling from a padded prompt passes, and a fault names its layer" do
    spec = spec(:llama)
    model = Bumblebee.build_model(spec)
    inputs = %{prompt(3) | "attention_mask" => plain([[0, 1, 1]], :u32)}
    params = params(model, Map.delete(inputs, "seed"))
    strategy = %{type: :multinomial_sampling, top_k: 5, top_p: 0.9}
    generate = generator(model, spec, max_new_tokens: 3, strategy: strategy)

    expected = compiled(generate, [params, inputs])
    assert_within(compiled(generate, [params, inputs], @checks), expected, 0)

    unknown = %{inputs | "input_ids" => plain([[1, 23, 1]], :u32)}
    error = catch_error(compiled(generate, [params, unknown], @checks))
    assert %Rexla.CheckError{layer: "embedder.token_embedding", value: 23} = error

    layer = "decoder.blocks.1.ffn.output"
    huge = update_in(params.data[layer]["kernel"], &Nx.broadcast(plain(3.0e38, :f32), &1))
    error = catch_error(compiled(generate, [huge, inputs], @checks))
    assert %Rexla.CheckError{layer: ^layer, op: :dot} = error
  end
end
