Code.require_file("support.exs", __DIR__)

defmodule Rexla.Models.TensorCoresTest do
  # Models of their real width at the default precision, so that a GPU runs its tuned kernels. The
  # CPU is the reference, and the examples hold that to PyTorch. Not async, as it reads the log.
  use ExUnit.Case

  import ExUnit.CaptureLog
  import Rexla.Models, only: [generator: 3, params: 3]
  alias Bumblebee.Audio.Whisper
  alias Bumblebee.Text.Llama
  alias Bumblebee.Vision.ResNet
  alias Nx.Defn.Composite

  @compile {:no_warn_undefined, [Axon, Bumblebee, Llama, ResNet, Whisper]}
  @moduletag :bumblebee
  @moduletag :cuda
  @moduletag timeout: 1_200_000

  @host {Rexla.Backend, client: :host}

  # Sixteen units of TF32's rounding, relative to the largest result.
  @tf32_bound 2 ** -7

  for {weights, tag} <- [trained: :pretrained, seeded: :card] do
    describe "with #{weights} weights" do
      @describetag tag

      test "SmolLM2 in bf16 is as near to f32 as on the CPU, and picks the same tokens" do
        %{model: model, spec: spec, params: params} = load(:smollm2, unquote(weights), :bf16)
        ids = tokens(size(80, 512), spec.vocab_size)
        inputs = %{"input_ids" => ids}
        wide = Composite.traverse(params, &Nx.as_type(&1, :f32))
        state = &List.last(Tuple.to_list(&1.hidden_states))

        exact = on_cpu(predict(Bumblebee.build_model(spec), state), [wide, inputs])
        cpu = on_cpu(predict(model, state), [params, inputs])
        gpu = on_gpu(predict(model, state), [params, inputs])
        assert distance(gpu, exact) <= 1.5 * distance(cpu, exact)

        generate = generator(model, spec, max_new_tokens: size(3, 32))
        prompt = %{"input_ids" => ids[[.., 0..15]], "seed" => Nx.tensor([1], backend: @host)}
        prompt = Map.put(prompt, "attention_mask", Nx.greater_equal(prompt["input_ids"], 0))
        generated = on_gpu(&generate.(&1, &2).token_ids, [params, prompt], :small)
        assert_greedy(spec, wide, prompt["input_ids"], generated)
      end

      test "Whisper agrees with the CPU" do
        %{model: model, spec: spec, params: params} = load(:whisper, unquote(weights), :f32)
        features = random({1, 3000, 80}, :audio, middle: 0, spread: 0.5, type: :f32)

        inputs = %{
          "input_features" => features,
          "decoder_input_ids" => tokens(4, spec.vocab_size)
        }

        assert_close(predict(model, & &1.logits), [params, inputs])
      end

      test "ResNet-50 agrees with the CPU" do
        %{model: model, params: params} = load(:resnet, unquote(weights), :f32)
        image = random({size(1, 16), 224, 224, 3}, :image, middle: 0, spread: 1, type: :f32)
        assert_close(predict(model, & &1.logits), [params, %{"pixel_values" => image}])
      end
    end
  end

  defp size(simulated, real),
    do: if(System.get_env("REXLA_SIM_PROFILE"), do: simulated, else: real)

  defp load(name, :trained, type) do
    repository = Examples.repository(elem(architecture(name), 0))
    {:ok, info} = Bumblebee.load_model(repository, type: type, backend: @host)
    info
  end

  defp load(name, :seeded, type) do
    {_repository, module, options} = architecture(name)
    spec = Bumblebee.configure(module, options)
    model = Bumblebee.build_model(spec, type: type)

    %{
      model: model,
      spec: spec,
      params: params(model, module.input_template(spec), random: &random/3)
    }
  end

  defp architecture(:smollm2) do
    {"HuggingFaceTB/SmolLM2-135M-Instruct", Llama,
     architecture: :for_causal_language_modeling,
     vocab_size: 49_152,
     hidden_size: 576,
     intermediate_size: 1536,
     num_blocks: 30,
     num_attention_heads: 9,
     num_key_value_heads: 3}
  end

  defp architecture(:whisper) do
    sides =
      for side <- [:encoder, :decoder],
          {option, value} <- [num_blocks: 4, num_attention_heads: 6, intermediate_size: 1536],
          do: {:"#{side}_#{option}", value}

    {"openai/whisper-tiny", Whisper,
     [architecture: :for_conditional_generation, vocab_size: 51_865, hidden_size: 384] ++ sides}
  end

  defp architecture(:resnet) do
    {"microsoft/resnet-50", ResNet, architecture: :for_image_classification, num_labels: 1000}
  end

  defp random(shape, seed, middle: middle, spread: spread, type: type) do
    draw = &(&1 |> Nx.Random.normal_split(&2, &3, shape: shape) |> Nx.as_type(type))

    Nx.with_default_backend(@host, fn ->
      on_cpu(draw, [Nx.Random.key(:erlang.phash2(seed)), middle / 1, spread / 1])
    end)
  end

  defp tokens(count, words),
    do:
      Nx.tensor([for(at <- 1..count, do: 100 + rem(at * 7919, div(words, 8)))],
        type: :u32,
        backend: @host
      )

  defp predict(model, pick) do
    {_init, predict} = Axon.build(model, global_layer_options: [output_hidden_states: true])
    &pick.(predict.(&1, &2))
  end

  defp on_cpu(fun, args), do: Rexla.jit_apply(fun, args, client: :host)

  # Fails unless a tensor-core instruction is in the kernels, the card's best for `:large` products,
  # and no kernel is given up for a portable one.
  defp on_gpu(fun, args, products \\ :large) do
    %{driver: %{cuda: cuda}, cards: [card | _]} = Rexla.doctor()
    wanted = if card.ptx_target == "sm_90a" and products == :large, do: "wgmma", else: "mma.sync"
    ptx = Rexla.to_ptx(fun, args, capability: version(card.capability), cuda: version(cuda))
    assert Enum.any?(ptx, &(&1 =~ wanted)), "no kernel has #{wanted}"

    args = Enum.map(args, &Nx.backend_copy(&1, {Rexla.Backend, client: :cuda}))
    {result, log} = with_log(fn -> Rexla.jit_apply(fun, args, client: :cuda) end)
    refute log =~ "cannot be used"
    Nx.backend_copy(result, @host)
  end

  defp version(text),
    do: text |> String.split(".") |> Enum.map(&String.to_integer/1) |> List.to_tuple()

  defp assert_close(fun, args),
    do: assert(Examples.relative_error(on_gpu(fun, args), on_cpu(fun, args)) <= @tf32_bound)

  defp distance(found, exact) do
    norm = &Nx.LinAlg.norm(Nx.flatten(&1))
    Nx.to_number(on_cpu(&Nx.divide(norm.(Nx.subtract(&1, &2)), norm.(&2)), [found, exact]))
  end

  # In bf16 rounding decides between tokens that nearly tie, so each only has to be as good as the best.
  defp assert_greedy(spec, params, prompt, generated) do
    ids = Nx.concatenate([prompt, generated], axis: 1)

    logits =
      on_cpu(predict(Bumblebee.build_model(spec), & &1.logits), [params, %{"input_ids" => ids}])

    for {token, at} <- Enum.with_index(Nx.to_flat_list(generated), Nx.size(prompt) - 1) do
      row = logits[0][at]

      [chosen, best, largest] =
        Enum.map([row[token], Nx.reduce_max(row), Nx.reduce_max(Nx.abs(row))], &Nx.to_number/1)

      assert best - chosen <= largest * 2 ** -5
    end
  end
end
