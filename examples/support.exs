defmodule Examples.MiniLM do
  @moduledoc """
  all-MiniLM-L6-v2 and PyTorch's answers for it, shared by the demo, the tests and the benchmarks.
  """

  # The tests also load this where Bumblebee is absent, and then leave it unused.
  @compile {:no_warn_undefined, [Axon, Axon.ModelState, Bumblebee, Safetensors]}

  @name "sentence-transformers/all-MiniLM-L6-v2"
  @reference Path.join(__DIR__, "reference/minilm.safetensors")

  @doc "The model's folder under `REXLA_MODELS`, or else its place on the Hugging Face hub."
  @spec repository() :: Bumblebee.repository()
  def repository do
    case System.get_env("REXLA_MODELS", "") do
      "" -> {:hf, @name}
      folder -> {:local, Path.join(folder, @name)}
    end
  end

  @doc "The trained model, with its parameters on `client`."
  @spec load(atom()) :: Bumblebee.model_info()
  def load(client) do
    {:ok, info} = Bumblebee.load_model(repository(), backend: {Rexla.Backend, client: client})
    info
  end

  @doc "The same architecture with seeded random parameters, on `Nx.BinaryBackend`."
  @spec random(integer()) :: Bumblebee.model_info()
  def random(seed) do
    spec =
      Bumblebee.configure(Bumblebee.Text.Bert,
        architecture: :base,
        hidden_size: 384,
        num_blocks: 6,
        num_attention_heads: 12,
        intermediate_size: 1536
      )

    model = Bumblebee.build_model(spec)
    {init, _predict} = Axon.build(model, seed: seed, compiler: Rexla, client: :host)
    params = init.(%{"input_ids" => Nx.template({1, 1}, :u32)}, Axon.ModelState.empty())
    %{model: model, spec: spec, params: Nx.backend_transfer(params, Nx.BinaryBackend)}
  end

  @doc "A compiled function from token inputs to the last hidden states."
  @spec encoder(Bumblebee.model_info(), atom()) :: (map() -> Nx.Tensor.t())
  def encoder(%{model: model, params: params}, client) do
    {_init, predict} = Axon.build(model)
    encode = Rexla.jit(&predict.(&1, &2).hidden_state, client: client)
    params = Nx.backend_copy(params, {Rexla.Backend, client: client})
    &encode.(params, &1)
  end

  @doc "The inputs of `reference/minilm.py`, and the hidden states that PyTorch gave for them."
  @spec reference() :: {map(), Nx.Tensor.t()}
  def reference do
    tensors = Nx.with_default_backend(Nx.BinaryBackend, fn -> Safetensors.read!(@reference) end)
    {hidden_state, inputs} = Map.pop!(tensors, "hidden_state")
    {inputs, hidden_state}
  end

  @doc """
  The largest difference of two f32 tensors, relative to the largest magnitude in `expected`.
  It is computed without Rexla, and raises on a NaN or an infinity.
  """
  @spec relative_error(Nx.Tensor.t(), Nx.Tensor.t()) :: float()
  def relative_error(%{shape: shape} = actual, %{shape: shape} = expected) do
    [actual, expected] = Enum.map([actual, expected], &Nx.to_flat_list/1)
    difference = actual |> Enum.zip_with(expected, &abs(&1 - &2)) |> Enum.max()
    difference / (expected |> Enum.map(&abs/1) |> Enum.max())
  end
end
