defmodule Bench.Models do
  @moduledoc "The rows and targets for trained models on the CPU."

  import Bench.Target
  alias Bench.{Language, Row, Side}

  @minilm "sentence-transformers/all-MiniLM-L6-v2"
  @smollm2 "HuggingFaceTB/SmolLM2-135M-Instruct"
  @common [mode: :model, sides: [:rexla, :torch], stages: 4]

  @spec rows(Bench.Options.t()) :: [Row.t()]
  def rows(%{tiny: tiny?} = options) do
    size = &if(tiny?, do: &2, else: &1)
    text = &[Row.integers(&1, 1000..29_999), Row.integers(&1, 1..1)]

    encoders =
      for type <- [:f32, :bf16], [batch, tokens] = shape <- [[8, 128], [1, 37]] do
        fields = [work: {:tokens, batch * tokens}] ++ forward(@minilm, :minilm, type)
        Row.new("MiniLM #{type} #{batch}x#{tokens}", :encode, text.(size.(shape, [1, 5])), fields)
      end

    # ViT takes no smaller image, and on a small one ResNet-50 in bf16 misses the bound in PyTorch too.
    classifiers =
      for {name, model, group, batches} <- [
            {"ResNet-50", "microsoft/resnet-50", :resnet, [1, 8]},
            {"ViT-base", "google/vit-base-patch16-224", :vit, [1, 4]}
          ],
          type <- [:f32, :bf16],
          batch <- batches do
        images = Row.floats([size.(batch, 1), 224, 224, 3])
        fields = forward(model, group, type)
        Row.new("#{name} #{type} #{batch}x224x224", :classify, [images], fields)
      end

    generators =
      for {name, model, type, group, check} <- [
            {"distilgpt2", "distilbert/distilgpt2", :f32, :distilgpt2, :exact},
            {"SmolLM2", @smollm2, :f32, :smollm2, :exact},
            {"SmolLM2", @smollm2, :bf16, :bf16, :close}
          ] do
        options = %{model: model, type: type, tokens: size.(48, 2)}
        fields = [group: group, type: type, check: check, options: options, work: {:tokens, 48}]
        prompt = text.([1, size.(16, 3)])
        Row.new("#{name} #{type} 16 + 48 tokens", :generate, prompt, fields ++ @common)
      end

    encoders ++ classifiers ++ generators ++ Language.rows(options)
  end

  @spec targets() :: [Bench.Target.t()]
  def targets do
    torch = [each: fn result, _ -> speedup(result, [:torch]) end]
    runtimes = [each: fn result, _ -> speedup_over_all(result, Side.runtimes()) end]
    against = &"the worst #{&1} row, against ONNX Runtime and OpenVINO"

    [
      new(against.(:f32), [:minilm, :resnet, :vit], {:at_least, 1.0}, "x", runtimes),
      new(against.(:bf16), :forward_bf16, {:at_least, 1.0}, "x", runtimes),
      new("MiniLM, against PyTorch", :minilm, {:at_least, 1.1}, "x", torch),
      new("ResNet-50, against PyTorch", :resnet, {:at_least, 1.0}, "x", torch),
      new(
        "distilgpt2's tokens a second, against PyTorch",
        :distilgpt2,
        {:at_least, 1.5},
        "x",
        torch
      ),
      new("SmolLM2's tokens a second, against PyTorch", :smollm2, {:at_least, 1.5}, "x", torch),
      new("SmolLM2 in bf16, against its own f32", :bf16, {:at_least, 1.6}, "x", each: &narrow/2)
    ] ++ Language.targets()
  end

  # Two results in bf16 can err in opposite directions, so each is set against ONNX Runtime's f32.
  defp forward(model, group, type) do
    Keyword.merge(@common,
      group: if(type == :f32, do: group, else: :forward_bf16),
      type: type,
      reference: if(type == :bf16, do: :onnxruntime),
      options: %{model: model, type: type},
      sides: [:rexla, :torch | Side.runtimes()]
    )
  end

  defp narrow(result, results) do
    wide = Enum.find(results, &match?(%{row: %{group: :smollm2}, faults: []}, &1))
    ratio(seconds(wide, :rexla), seconds(result, :rexla))
  end
end
