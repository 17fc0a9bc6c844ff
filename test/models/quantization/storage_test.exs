Code.require_file("support.exs", __DIR__)

defmodule Rexla.Models.Quantization.StorageTest do
  use ExUnit.Case, async: true

  import Rexla.Models
  import Rexla.Models.Quantized
  alias Rexla.Quantization

  @compile {:no_warn_undefined, [Axon, Bumblebee, Safetensors]}
  @moduletag :bumblebee

  setup_all do
    llama = llama()
    %{float: llama.model, quantized: Quantization.quantize(llama.model, llama.params, bits: 4)}
  end

  setup %{quantized: {model, params}} do
    folder =
      Path.join(System.tmp_dir!(), "rexla-#{System.pid()}-#{System.unique_integer([:positive])}")

    File.mkdir!(folder)
    on_exit(fn -> File.rm_rf!(folder) end)
    path = Path.join(folder, "llama.safetensors")
    Quantization.save!(path, model, params)
    %{path: path}
  end

  defp refused(path, model),
    do: assert_raise(ArgumentError, fn -> Quantization.load!(path, model) end).message

  test "a saved model loads without its float weights", %{
    path: path,
    float: float,
    quantized: {model, params}
  } do
    assert File.ls!(Path.dirname(path)) == ["llama.safetensors"]
    assert {_model, ^params} = Quantization.load!(path, float, backend: Nx.BinaryBackend)

    {loaded, on_device} = Quantization.load!(path, float, backend: Rexla.Backend)
    assert %Rexla.Backend{} = on_device.data["embedder.token_embedding"]["codes"].data
    input = Map.delete(prompt(3), "seed")

    assert_within(
      predict(loaded, on_device, input).logits,
      predict(model, params, input).logits,
      0
    )

    again = path <> ".again"
    Quantization.save!(again, loaded, on_device)
    assert File.read!(again) == File.read!(path)
  end

  test "blocks, state and layers that are never run are kept", %{path: path} do
    block = Axon.block(&(&1 |> Axon.dense(8) |> Axon.batch_norm()))
    idle = Axon.input("idle", optional: true) |> Axon.dense(4) |> Axon.optional()
    {sequence, _state} = Axon.input("x") |> block.() |> Axon.lstm(4)
    float = Axon.layer(fn x, _idle, _opts -> x end, [Axon.dense(sequence, 3), idle])

    input = %{"x" => random({2, 3, 16}, :x)}
    {model, params} = Quantization.quantize(float, params(float, input), bits: 4)
    Quantization.save!(path, model, params)
    assert {loaded, ^params} = Quantization.load!(path, float, backend: Nx.BinaryBackend)
    assert_within(predict(loaded, params, input), predict(model, params, input), 0)
  end

  test "a file that is cut short anywhere is refused", %{path: path, float: float} do
    whole = File.read!(path)
    <<header::little-64, _::binary>> = whole

    for size <- [0, 5, 100, header + 8, div(header + byte_size(whole), 2), byte_size(whole) - 1] do
      File.write!(path, binary_part(whole, 0, size))
      assert refused(path, float) =~ "is truncated, damaged or not a safetensors file"
    end

    File.write!(path, "This is no safetensors file.")
    assert refused(path, float) =~ "not a safetensors file"
  end

  test "another version, and a file of float weights, are refused", %{path: path, float: float} do
    File.write!(
      path,
      String.replace(File.read!(path), ~s("format_version":1), ~s("format_version":2))
    )

    assert refused(path, float) =~ "has format version 2, and this Rexla reads version 1"

    Safetensors.write!(path, %{"kernel" => random({2, 2}, :kernel)})
    assert refused(path, float) =~ "was not written by Rexla.Quantization.save!/3"
  end

  test "another model's file is refused", %{path: path} do
    other =
      &Bumblebee.build_model(
        spec(:llama, Keyword.merge([hidden_size: 32, intermediate_size: 48], &1))
      )

    for {model, reason} <- [
          {other.(num_blocks: 3), ~s(it lacks the parameter "decoder.blocks.2.)},
          {other.(num_blocks: 1), ~s(this model has no parameter "decoder.blocks.1.)},
          {other.(intermediate_size: 64), "has the shape {48, 32}, and this model's {64, 32}"},
          {other.(vocab_size: 24), "has the shape {23, 32}, and this model's {24, 32}"},
          {Bumblebee.build_model(spec(:gpt2)), "it lacks the parameter"}
        ] do
      assert refused(path, model) =~ "holds another model: "
      assert refused(path, model) =~ reason
    end
  end

  test "float and quantised models are not mixed up", %{
    path: path,
    float: float,
    quantized: {model, params}
  } do
    assert refused(path, model) =~ "as it was before it was quantised"

    for {model, params} <- [{float, params}, {model, llama().params}] do
      assert_raise ArgumentError, ~r"that Rexla.Quantization.quantize/3 returned", fn ->
        Quantization.save!(path, model, params)
      end
    end

    assert_raise ArgumentError, ~r"cannot save templates", fn ->
      Quantization.save!(path, model, Nx.to_template(params))
    end
  end
end
