Code.require_file("../../examples/support.exs", __DIR__)

defmodule Bench.Workloads.Models do
  @moduledoc """
  Trained models through Bumblebee, as in `models_torch.py`. Each gives the function to time, and
  another whose result is compared in its place, or `nil`.
  """

  alias Bumblebee.Text.Generation

  @type calls :: {(tuple() -> term()), (tuple() -> term()) | nil}

  @spec encode(map()) :: calls()
  def encode(%{model: name, type: type}) do
    forward = forward(load(name, type, architecture: :base), & &1.hidden_state)
    {fn {ids, mask} -> forward.(%{"input_ids" => ids, "attention_mask" => mask}) end, nil}
  end

  @spec classify(map()) :: calls()
  def classify(%{model: name, type: type}) do
    forward = forward(load(name, type), & &1.logits)
    {fn {pixels} -> forward.(%{"pixel_values" => pixels}) end, nil}
  end

  @spec generate(map()) :: calls()
  def generate(%{model: name, type: type, tokens: tokens}) do
    info = load(name, type)
    generate = generator(name, info, tokens)
    inputs = fn {ids, mask} -> %{"input_ids" => ids, "attention_mask" => mask} end
    logits = forward(info, & &1.logits)

    # In bf16 rounding decides between tokens, so the prompt's logits are compared.
    {&generate.(inputs.(&1)), if(type == "bf16", do: &logits.(inputs.(&1)))}
  end

  @doc "Generation as `side_llama_cpp.py` has it, after `padding` masked tokens. The prompt's last logits are compared."
  @spec complete(map()) :: calls()
  def complete(%{model: name, weights: weights, tokens: tokens, padding: padding}) do
    info = with_weights(name, weights)
    generate = generator(name, info, tokens)
    logits = forward(info, & &1.logits[[.., -1]])
    pad = &Nx.pad(&1, 0, [{0, 0, 0}, {padding, 0, 0}])

    inputs = fn {ids} ->
      %{"input_ids" => pad.(ids), "attention_mask" => pad.(Nx.broadcast(1, ids))}
    end

    {&generate.(inputs.(&1)), &logits.(inputs.(&1))}
  end

  defp with_weights(name, bits) when bits in ~w(4 8) do
    info = load(name, "f32")

    {model, params} =
      Rexla.Quantization.quantize(info.model, info.params, bits: String.to_integer(bits))

    %{info | model: model, params: params}
  end

  defp with_weights(name, type), do: load(name, type)

  defp generator(name, %{model: model, spec: spec, params: params}, tokens) do
    {:ok, config} = Bumblebee.load_generation_config(Examples.repository(name))
    # No token is the end token, so that it runs to its length.
    ends = [eos_token_id: spec.vocab_size, pad_token_id: 0]
    config = Bumblebee.configure(config, [max_new_tokens: tokens] ++ ends)
    generate = Rexla.jit(Generation.build_generate(model, spec, config))
    seed = Nx.tensor([1], type: :s64)
    &generate.(params, Map.put(&1, "seed", seed)).token_ids
  end

  defp load(name, type, opts \\ []) do
    opts = [type: String.to_atom(type)] ++ opts
    {:ok, info} = Bumblebee.load_model(Examples.repository(name), opts)
    info
  end

  defp forward(%{model: model, params: params}, pick) do
    {_init, predict} = Axon.build(model)
    compiled = Rexla.jit(&pick.(predict.(&1, &2)))
    &compiled.(params, &1)
  end
end
