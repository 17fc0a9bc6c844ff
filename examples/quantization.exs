# Loads a language model on the host, quantises it, saves it, and serves it from the saved file.
# Run it with `scripts/example quantization [4 | 8]`.

Code.require_file("support.exs", __DIR__)

bits =
  case System.argv() do
    [] -> 4
    [bits] when bits in ~w(4 8) -> String.to_integer(bits)
    other -> raise "expected 4 or 8, got: #{Enum.join(other, " ")}"
  end

Nx.global_default_backend(Rexla.Backend)
repository = Examples.repository("HuggingFaceTB/SmolLM2-135M-Instruct")
path = Path.join(System.tmp_dir!(), "smollm2-#{System.pid()}.safetensors")

# The float weights stay on the host, so a card needs room only for the result.
{:ok, info} = Bumblebee.load_model(repository, backend: {Rexla.Backend, client: :host})
{model, params} = Rexla.Quantization.quantize(info.model, info.params, bits: bits)
Rexla.Quantization.save!(path, model, params)
IO.puts("\nSaved #{div(File.stat!(path).size, 1_000_000)} MB in #{bits} bits")

# A server starts here, and never reads the float weights.
{:ok, spec} = Bumblebee.load_spec(repository)
{model, params} = Rexla.Quantization.load!(path, Bumblebee.build_model(spec))
File.rm!(path)

{:ok, tokenizer} = Bumblebee.load_tokenizer(repository)
{:ok, config} = Bumblebee.load_generation_config(repository)
config = Bumblebee.configure(config, max_new_tokens: 24)

serving =
  Bumblebee.Text.generation(%{model: model, params: params, spec: spec}, tokenizer, config,
    compile: [batch_size: 1, sequence_length: 32],
    defn_options: [compiler: Rexla, precision: :highest]
  )

reference = Examples.reference("quantization.json")
%{results: [%{text: text}]} = Nx.Serving.run(serving, reference["prompt"])
IO.puts("\n#{reference["prompt"]}#{text}\n")

expected = Bumblebee.Tokenizer.decode(tokenizer, reference["#{bits} bits"])
Examples.check_equal!("text beside PyTorch's with the same dequantised weights", text, expected)
