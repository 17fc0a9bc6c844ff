Code.require_file("support.exs", __DIR__)

defmodule Rexla.Models.Quantization.LayersTest do
  use ExUnit.Case, async: true

  import Rexla.Case, only: [plain: 2]
  import Rexla.Models
  import Rexla.Models.Quantized
  import Rexla.Quantization, only: [quantize: 2, quantize: 3]

  @compile {:no_warn_undefined,
            [Axon, Axon.MixedPrecision, Axon.ModelState, Axon.Quantization, Bumblebee]}
  @moduletag :axon

  defp network do
    Axon.input("ids")
    |> Axon.embedding(11, 64)
    |> Axon.dense(48, activation: :relu)
    |> Axon.layer_norm()
    |> Axon.dense(5, use_bias: false)
  end

  defp ids, do: plain([[1, 10, 0], [4, 4, 7]], :s32)

  defp types(params) do
    for {name, %{"codes" => %{type: {:s, size}}}} <- params.data,
        into: %{},
        do: {name, if(size == 32, do: 4, else: 8)}
  end

  for bits <- [4, 8] do
    test "#{bits} bits give the float model's results for the same weights, on both backends" do
      params = params(network(), ids())
      {model, quantized} = quantize(network(), params, bits: unquote(bits))

      assert types(quantized) == Map.new(~w(embedding_0 dense_0 dense_1), &{&1, unquote(bits)})
      assert %Nx.BinaryBackend{} = quantized.data["dense_0"]["codes"].data

      expected = reference(network(), dequantized(params, quantized), ids())
      assert_within(predict(model, quantized, ids()), expected, 1.0e-5)
      assert_within(reference(model, quantized, ids()), expected, 1.0e-5)
    end
  end

  test "layers in blocks, nested and used twice, and layers that share a name" do
    inner = Axon.block(&Axon.dense(Axon.dense(&1, 24), 16))
    outer = Axon.block(&(&1 |> Axon.add(&2) |> inner.() |> Axon.dense(8) |> Axon.dense(16)))
    shared = &(&1 |> Axon.dense(8, name: "down") |> Axon.dense(16, name: "up"))
    input = Axon.input("x")
    float = input |> outer.(input) |> outer.(input) |> shared.() |> shared.() |> Axon.dense(3)

    x = random({2, 16}, :x)
    params = params(float, x)
    {model, quantized} = quantize(float, params, bits: 4, except: ["block_0.dense_1"])

    assert %{"block_0" => %{"dense_1" => %{"codes" => _}}, "dense_1" => %{"kernel" => _}} =
             quantized.data["block_0"]

    assert types(quantized) == %{"down" => 4, "up" => 4, "dense_4" => 4}
    expected = reference(float, dequantized(params, quantized), x)
    assert_within(predict(model, quantized, x), expected, 1.0e-5)
  end

  test "a kernel that a custom layer reads too stays as it is" do
    kernel = Axon.param("kernel", {8, 8})
    dense = Axon.input("x") |> Axon.dense(8, name: "both", use_bias: false)

    float =
      Axon.layer(fn x, w, _ -> Nx.dot(x, w) end, [dense, kernel], name: "both")
      |> Axon.dense(3, name: "out")

    x = random({2, 8}, :x)
    params = params(float, x)
    {model, quantized} = quantize(float, params)
    assert types(quantized) == %{"out" => 8}

    assert_within(
      predict(model, quantized, x),
      reference(float, dequantized(params, quantized), x),
      1.0e-5
    )
  end

  test "a second embedding and a dense head with a bias are tied to an equal embedding" do
    [first, second] = for _ <- 1..2, do: Axon.embedding(Axon.input("ids"), 11, 16)
    float = first |> Axon.multiply(second) |> Axon.dense(11)
    params = params(float, ids())
    table = params.data["embedding_0"]["kernel"]
    params = put_in(params.data["embedding_1"]["kernel"], table)
    params = put_in(params.data["dense_0"]["kernel"], Nx.transpose(table))

    {model, quantized} = quantize(float, params, bits: 4)
    assert types(quantized) == %{"embedding_0" => 8}
    assert Map.keys(quantized.data["dense_0"]) == ["bias"]
    assert templates(model, ids()).data == Nx.to_template(quantized).data

    ties = %{"embedding_1" => "embedding_0", "dense_0" => "embedding_0"}
    expected = reference(float, dequantized(params, quantized, ties), ids())
    assert_within(predict(model, quantized, ids()), expected, 1.0e-5)
  end

  test "a policy casts the weights and not their scales, whether it is applied before or after" do
    policy = Axon.MixedPrecision.create_policy(compute: {:bf, 16}, output: {:bf, 16})
    mixed = &Axon.MixedPrecision.apply_policy(&1, policy)
    float = Axon.embedding(Axon.input("ids"), 11, 64)
    params = params(float, ids())
    {before, quantized} = quantize(mixed.(float), params)
    {later, _} = quantize(float, params)
    expected = predict(mixed.(float), dequantized(params, quantized), ids())

    for model <- [before, mixed.(later)] do
      found = predict(model, quantized, ids())
      assert {found.type, Nx.to_binary(found)} == {{:bf, 16}, Nx.to_binary(expected)}
    end
  end

  test "quantised weights are frozen, and the rest can be initialised and trained" do
    params = Axon.ModelState.freeze(params(network(), ids()), &(List.last(&1) == "beta"))
    {model, quantized} = quantize(network(), params, bits: 4)
    trainable = Axon.ModelState.trainable_parameters(quantized)

    assert Map.new(trainable, fn {name, layer} -> {name, Map.keys(layer)} end) == %{
             "dense_0" => ["bias"],
             "layer_norm_0" => ["gamma"]
           }

    assert templates(model, ids()).data == Nx.to_template(quantized).data

    gradient = fn model, params ->
      {_init, predict} = Axon.build(model)
      loss = &Nx.sum(predict.(Axon.ModelState.update(&2, &1), &3))

      compiled(fn t, p, ids -> Nx.Defn.grad(t, &loss.(&1, p, ids)) end, [trainable, params, ids()])
    end

    assert_within(
      gradient.(model, quantized),
      gradient.(network(), dequantized(params, quantized)),
      1.0e-5
    )
  end

  test "bad arguments are named" do
    params = params(network(), ids())
    {model, quantized} = quantize(network(), params)
    dense = Axon.dense(Axon.input("x"), 4)
    {axons, axons_params} = Axon.Quantization.quantize(dense, params(dense, random({1, 8}, :x)))
    integers = put_in(params.data["dense_0"]["kernel"], plain([[1]], :s32))

    for {args, message} <- [
          {[network(), params, [bits: 3]], "expected :bits to be 4 or 8, got: 3"},
          {[network(), params, [head_bits: nil]], "expected :head_bits to be 4 or 8"},
          {[network(), params, [group_size: 12]], ":group_size to be a positive multiple of 8"},
          {[network(), params, [group_size: 0]], ":group_size to be a positive multiple of 8"},
          {[network(), params, [backend: :cuda]], ":backend to be an Nx backend"},
          {[network(), params, [except: "dense_0"]], ":except to be a list of layer names"},
          {[network(), params, [except: ["dense_9"]]], ~s(:except names "dense_9")},
          {[network(), params, [groups: 8]], "unknown keys [:groups]"},
          {[params, network(), []], "expected an Axon model"},
          {[network(), [], []], "expected an Axon.ModelState"},
          {[network(), %{}, []], "nothing to quantise"},
          {[network(), quantized, []], "nothing to quantise"},
          {[network(), integers, []], ~s("dense_0" to be a matrix of real floats)},
          {[model, quantized, []], "already quantised"},
          {[axons, axons_params, []], "already quantised"}
        ] do
      error = assert_raise ArgumentError, fn -> apply(Rexla.Quantization, :quantize, args) end
      assert error.message =~ message
    end
  end

  describe "Bumblebee" do
    @describetag :bumblebee

    defp tokens(%{spec: spec}, model, params) do
      generate = generator(model, spec, max_new_tokens: 6)
      Nx.to_flat_list(compiled(generate, [params, prompt(3)]).token_ids)
    end

    test "a tied head is stored once, in 8 bits, and generates what its float weights do" do
      llama = llama()
      {model, quantized} = quantize(llama.model, llama.params, bits: 4)

      assert {%{"embedder.token_embedding" => 8}, blocks} =
               Map.split(types(quantized), ["embedder.token_embedding"])

      assert Map.values(blocks) == List.duplicate(4, 14)
      refute Map.has_key?(quantized.data, "language_modeling_head.output")

      floats = dequantized(llama.params, quantized, ties())
      assert tokens(llama, model, quantized) == tokens(llama, llama.model, floats)
      input = Map.delete(prompt(3), "seed")

      assert_within(
        predict(model, quantized, input).logits,
        reference(llama.model, floats, input).logits,
        1.0e-5
      )

      assert templates(model, input).data == Nx.to_template(quantized).data
    end

    test "a head that differs from the embedding in one weight is not tied" do
      %{model: model, params: params} = llama()
      [{head, table}] = Map.to_list(ties())

      params =
        update_in(params.data[head]["kernel"], &Nx.put_slice(&1, [22, 31], plain([[9]], :f32)))

      for {opts, bits} <- [{[], 8}, {[head_bits: 4], 4}] do
        {_model, quantized} = quantize(model, params, [bits: 4] ++ opts)
        assert %{^head => ^bits, ^table => 4} = types(quantized)
      end
    end

    test "a bf16 model computes in bf16" do
      llama = llama([], type: :bf16)
      {model, quantized} = quantize(llama.model, llama.params, bits: 4)
      input = Map.delete(prompt(3), "seed")
      %{logits: found} = predict(model, quantized, input)
      assert found.type == {:bf, 16}

      assert_within(
        found,
        predict(llama.model, dequantized(llama.params, quantized, ties()), input).logits,
        0.02
      )
    end

    for name <- [:gpt2, :t5, :bart] do
      test "#{name} generates what its float weights do" do
        spec = spec(unquote(name))
        float = Bumblebee.build_model(spec)
        ids = prompt(3)["input_ids"]
        params = params(float, %{"input_ids" => ids, "decoder_input_ids" => ids})
        {model, quantized} = quantize(float, params, bits: 4)

        generate =
          &compiled(generator(&1, spec, max_new_tokens: 4, decoder_start_token_id: 1), [
            &2,
            prompt(3)
          ])

        assert_within(
          generate.(model, quantized),
          generate.(float, dequantized(params, quantized)),
          0
        )
      end
    end
  end
end
