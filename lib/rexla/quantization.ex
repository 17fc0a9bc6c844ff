defmodule Rexla.Quantization do
  @moduledoc """
  Stores the dense layers and embeddings of an Axon model in 4 or 8 bits.

      {:ok, info} = Bumblebee.load_model({:hf, "HuggingFaceTB/SmolLM2-135M-Instruct"})
      {model, params} = Rexla.Quantization.quantize(info.model, info.params, bits: 4)
      serving = Bumblebee.Text.generation(%{info | model: model, params: params}, tokenizer, config)

  The result is ordinary Nx, integers with a scale for each group of weights, so it runs on any
  backend. Rexla's kernels dequantise in registers. See [Quantisation](quantization.md).

  This module needs Axon. `save!/3` and `load!/3` also need Safetensors. Bumblebee brings both.
  """

  alias Rexla.Quantization.{Layer, Model, Rounding, Selection, State, Storage}

  @typedoc "An `Axon` model."
  @type model :: struct()

  @typedoc "An `Axon.ModelState`."
  @type params :: struct()

  @doc """
  Returns the quantised model and its parameters. `params` is left as it is.

  Each weight is rounded on the device that holds it, or on the CPU if that is not Rexla's, and only
  the result goes to `:backend`. Templates give templates.

  ## Options

    * `:bits` - 4 or 8. Defaults to 8.

    * `:group_size` - how many of a layer's inputs share a scale: a multiple of 8. Defaults to 32.

    * `:head_bits` - the bits of a language model's output layer, and of an embedding that is tied
      to it. Defaults to 8, because this layer loses the most in 4.

    * `:except` - layers to leave as they are: a list of names, or a function that is given a name.
      A layer inside a block is named `"block.layer"`.

    * `:backend` - where to put all the parameters, such as `{Rexla.Backend, client: :cuda}`. By
      default each stays on its backend.
  """
  @spec quantize(model(), params() | map(), keyword()) :: {model(), params()}
  def quantize(model, params, opts \\ []) do
    opts = options!(opts, bits: 8, group_size: 32, head_bits: 8, except: [], backend: nil)
    layers = Model.layers(model)

    if Enum.any?(layers, & &1.quantized?),
      do: raise(ArgumentError, "the model is already quantised")

    tensors = State.flatten(params)
    chosen = Selection.choose(layers, tensors, opts)
    kept = Map.drop(tensors, Enum.map(chosen, &Layer.key(&1.layer, "kernel")))
    kept = Map.new(kept, fn {key, tensor} -> {key, copy(tensor, opts[:backend])} end)

    tensors =
      for %{tied_to: nil} = choice <- chosen, reduce: kept do
        tensors -> Map.merge(tensors, round_weights(choice, opts[:backend]))
      end

    plan = Map.new(chosen, &{&1.layer.path, %{type: &1.kernel.type, tied_to: &1.tied_to}})
    model = Model.rewrite(model, plan, tensors)
    {model, State.new(Model.layers(model), tensors, params)}
  end

  @doc """
  Writes what `quantize/3` returned to a safetensors file, a tensor at a time.

  The file appears under its name only when it is complete.
  """
  @spec save!(Path.t(), model(), params()) :: :ok
  def save!(path, model, params),
    do: Storage.write!(path, Model.layers(model), State.flatten(params))

  @doc """
  Reads a file of `save!/3`, a tensor at a time, and returns the quantised model and its parameters.

  `model` is the model as it was before `quantize/3`. Its weights are not needed:

      {:ok, spec} = Bumblebee.load_spec(repository)
      {model, params} = Rexla.Quantization.load!(path, Bumblebee.build_model(spec))

  Raises `ArgumentError` if the file is damaged, is of another format version, or is another model's.

  ## Options

    * `:backend` - where to put the parameters. Defaults to `Nx.default_backend/0`.
  """
  @spec load!(Path.t(), model(), keyword()) :: {model(), params()}
  def load!(path, model, opts \\ []) do
    backend = options!(opts, backend: nil)[:backend] || Nx.default_backend()
    layers = Model.layers(model)

    if Enum.any?(layers, & &1.quantized?),
      do: raise(ArgumentError, "expected the model as it was before it was quantised")

    {plan, tensors} = Storage.read!(path, layers, backend)
    model = Model.rewrite(model, plan, tensors)
    {model, State.new(Model.layers(model), tensors, %{})}
  end

  defp round_weights(%{layer: layer, kernel: kernel, layout: layout}, backend) do
    case Rounding.quantize(kernel, Layer.input_axis(layer), layout, backend) do
      {:ok, codes, scales} ->
        %{Layer.key(layer, "codes") => codes, Layer.key(layer, "scales") => scales}

      :not_finite ->
        raise ArgumentError,
              "cannot quantise the layer #{inspect(Layer.name(layer))}: " <>
                "one of its weights is NaN, infinite or beyond the range of f32"
    end
  end

  defp copy(tensor, backend) do
    if backend == nil or is_struct(tensor.data, Nx.TemplateBackend),
      do: tensor,
      else: Nx.backend_copy(tensor, backend)
  end

  defp options!(opts, defaults) do
    opts = Keyword.validate!(opts, defaults)

    for {key, value} <- opts, expected = expected(key, value) do
      raise ArgumentError, "expected #{inspect(key)} to be #{expected}, got: #{inspect(value)}"
    end

    opts
  end

  defp expected(key, bits) when key in [:bits, :head_bits],
    do: if(bits not in [4, 8], do: "4 or 8")

  defp expected(:group_size, size),
    do:
      if(not (is_integer(size) and size > 0 and rem(size, 8) == 0),
        do: "a positive multiple of 8"
      )

  defp expected(:except, except) do
    valid? = is_function(except, 1) or (is_list(except) and Enum.all?(except, &is_binary/1))
    if not valid?, do: "a list of layer names or a function of one name"
  end

  defp expected(:backend, backend),
    do:
      if(not (backend == nil or backend?(backend)), do: "an Nx backend, or one with its options")

  defp backend?({module, opts}), do: Keyword.keyword?(opts) and backend?(module)

  defp backend?(module),
    do:
      is_atom(module) and Code.ensure_loaded?(module) and
        function_exported?(module, :from_binary, 3)
end
