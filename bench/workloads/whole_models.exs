defmodule Bench.Workloads.WholeModels do
  @moduledoc "Models of different kinds with random weights, each as a function and its arguments."

  alias Bumblebee.Text.{Generation, GenerationConfig}

  @spec all() :: [{String.t(), (-> {function(), [term()]})}]
  def all do
    [
      {"UNet 2x64x64, 32 and 64 channels", &unet/0},
      {"MiniLM 8x128", fn -> bert({8, 128}) end},
      {"MiniLM 1x37", fn -> bert({1, 37}) end},
      {"ResNet-50 1x224x224", &resnet/0},
      {"distilgpt2 16 + 32 tokens", &gpt2/0},
      {"CNN training step, 128x28x28", &training/0},
      {"k-means of 20,000x32", &k_means/0}
    ]
  end

  defp unet do
    options = [
      sample_size: 64,
      hidden_sizes: [32, 64],
      down_block_types: [:cross_attention_down_block, :down_block],
      up_block_types: [:up_block, :cross_attention_up_block],
      num_attention_heads: 4,
      cross_attention_size: 32
    ]

    inputs = %{
      "sample" => floats({2, 64, 64, 4}),
      "timestep" => Nx.u32(500),
      "encoder_hidden_state" => floats({2, 77, 32})
    }

    forward(Bumblebee.Diffusion.UNet2DConditional, options, inputs, & &1.sample)
  end

  defp bert({batch, tokens}) do
    options = [hidden_size: 384, intermediate_size: 1536, num_blocks: 6, num_attention_heads: 12]
    forward(Bumblebee.Text.Bert, options, text(batch, tokens), & &1.hidden_state)
  end

  defp resnet do
    options = [architecture: :for_image_classification, num_labels: 1000]
    inputs = %{"pixel_values" => floats({1, 224, 224, 3})}
    forward(Bumblebee.Vision.ResNet, options, inputs, & &1.logits)
  end

  defp gpt2 do
    options = [architecture: :for_causal_language_modeling, num_blocks: 6]
    spec = Bumblebee.configure(Bumblebee.Text.Gpt2, options)
    {model, inputs} = {Bumblebee.build_model(spec), text(1, 16)}
    tokens = [max_new_tokens: 32, pad_token_id: 0, eos_token_id: spec.vocab_size]

    generate =
      Generation.build_generate(model, spec, Bumblebee.configure(GenerationConfig, tokens))

    {&generate.(&1, &2).token_ids, [params(model, inputs), Map.put(inputs, "seed", Nx.s64([1]))]}
  end

  defp training do
    block =
      &(&1 |> Axon.conv(&2, kernel_size: 3, activation: :relu) |> Axon.max_pool(kernel_size: 2))

    features = "images" |> Axon.input() |> block.(32) |> block.(64) |> Axon.flatten()
    model = features |> Axon.dense(128, activation: :relu) |> Axon.dense(10, activation: :softmax)
    {init, step} = Axon.Loop.train_step(model, :categorical_cross_entropy, :adam, seed: 1)
    batch = {floats({128, 28, 28, 1}), Nx.eye({128, 10}, type: :f32)}
    state = Rexla.jit_apply(init, [batch, Axon.ModelState.empty()])

    # The second step's loss depends on all that the first one computes.
    {&step.(&1, step.(&1, &2)).loss, [batch, state]}
  end

  defp k_means do
    options = [num_clusters: 16, num_runs: 2, max_iterations: 10, init: :random]
    fit = &Scholar.Cluster.KMeans.fit(&1, [key: &2] ++ options).inertia
    {fit, [floats({20_000, 32}), Nx.Random.key(1)]}
  end

  defp forward(module, options, inputs, pick) do
    model = module |> Bumblebee.configure(options) |> Bumblebee.build_model()
    {_init, predict} = Axon.build(model)
    {&pick.(predict.(&1, &2)), [params(model, inputs), inputs]}
  end

  defp params(model, inputs) do
    {init, _predict} = Axon.build(model, compiler: Rexla, seed: 1)
    init.(inputs, Axon.ModelState.empty())
  end

  defp text(batch, tokens), do: Nx.backend_copy(Bench.tokens(batch, tokens), Rexla.Backend)

  defp floats(shape) do
    draw = &elem(Nx.Random.normal(&1, shape: shape), 0)
    Rexla.jit_apply(draw, [Nx.Random.key(Tuple.product(shape))])
  end
end
