# Generates text with a Llama whose layers are each cut over two devices, so that neither holds it.
# Run it with `scripts/example tensor_parallel`. Without two GPUs, the CPU stands in for them.

Code.require_file("support.exs", __DIR__)

# The model is loaded to the host's first device, which is no part of the mesh.
Application.put_env(:rexla, :clients, host: [device_count: 3])
Nx.global_default_backend({Rexla.Backend, client: :host})

[client: client, device_id: first] =
  where =
  if Rexla.Client.device_count(:cuda) >= 2,
    do: [client: :cuda, device_id: 0],
    else: [client: :host, device_id: 1]

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
repository = Examples.repository(name)
{:ok, %{model: model, spec: spec, params: params}} = Bumblebee.load_model(repository, type: :f32)
{:ok, tokenizer} = Bumblebee.load_tokenizer(repository)
{:ok, config} = Bumblebee.load_generation_config(repository)
config = Bumblebee.configure(config, max_new_tokens: 24)
generate = Bumblebee.Text.Generation.build_generate(model, spec, config)

# A layer that is cut by columns leaves each device some of the features, which the next one, cut by
# rows, takes as they are. The embedding and the last layer are cut by tokens, and norms are replicated.
layers =
  for {layer, %{"kernel" => _}} <- params.data, into: %{} do
    by_rows? = String.ends_with?(layer, [".output", "embedding"])
    {layer, if(by_rows?, do: %{0 => [0]}, else: %{1 => [0]})}
  end

mesh = %Nx.Mesh{name: "model", shape: {2}}
options = [input_shardings: [%{data: layers}, %{}], precision: :highest] ++ where
sharded = Rexla.shard_jit(generate, mesh, options)
shards = Rexla.Sharding.split(params, mesh, %{data: layers}, where)

reference = Examples.reference("generation.json")[name]
tokenizer = Bumblebee.configure(tokenizer, return_token_type_ids: false)

inputs =
  tokenizer |> Bumblebee.apply_tokenizer([reference["prompt"]]) |> Map.put("seed", Nx.tensor([0]))

[result, _the_same] = sharded.(for shard <- shards, do: [shard, inputs])

[text] = Bumblebee.Tokenizer.decode(tokenizer, result.token_ids)
IO.puts("\n#{reference["prompt"]}#{text}\n")

whole = Examples.bytes(params)

peaks =
  for id <- [first, first + 1], do: Rexla.Client.memory_map(client: client, device_id: id).peak

megabytes = &"#{div(&1, 1_000_000)} MB"

IO.puts(
  "The weights are #{megabytes.(whole)}. The devices held at most #{Enum.map_join(peaks, " and ", megabytes)}."
)

Examples.check_equal!(
  "greedy text beside PyTorch's",
  text,
  Bumblebee.Tokenizer.decode(tokenizer, reference["greedy"])
)

if Enum.max(peaks) > 0.6 * whole, do: raise("a device held more than 60% of the weights' bytes")
