# Rounds the dense layers of a language model to 8 bits with Axon.Quantization, and generates text.
# Rexla widens the weights inside each product, so they are never stored as floats.
# Run it with `scripts/example axon_quantization`.

Code.require_file("support.exs", __DIR__)

Nx.global_default_backend(Rexla.Backend)

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
repository = Examples.repository(name)
{:ok, info} = Bumblebee.load_model(repository)
{:ok, tokenizer} = Bumblebee.load_tokenizer(repository)
{:ok, config} = Bumblebee.load_generation_config(repository)
config = Bumblebee.configure(config, max_new_tokens: 24)

{model, params} = Axon.Quantization.quantize(info.model, info.params)

serving =
  Bumblebee.Text.generation(%{info | model: model, params: params}, tokenizer, config,
    defn_options: [compiler: Rexla, precision: :highest]
  )

%{"prompt" => prompt, "int8" => tokens} = Examples.reference("generation.json")[name]
%{results: [%{text: text}]} = Nx.Serving.run(serving, prompt)
[before, now] = Enum.map([info.params, params], &div(Examples.bytes(&1), 1_000_000))
IO.puts("\n#{prompt}#{text}\n\nWeights: #{before} MB in f32, #{now} MB with dense layers in int8")

expected = Bumblebee.Tokenizer.decode(tokenizer, tokens)
Examples.check_equal!("text beside PyTorch's with the same rounded weights", text, expected)
