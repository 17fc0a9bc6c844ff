defmodule Rexla.Quantization.Selection do
  @moduledoc false
  # Which layers are quantised, in what layout, and which share their weights.
  #
  # A head is a dense layer that no other follows, with the shape of an embedding. Bumblebee loads tied
  # weights as two equal tensors, so a head or an embedding is tied to an earlier embedding by value.

  alias Rexla.Quantization.{Layer, Layout, Rounding, State}

  @type choice :: %{
          layer: Layer.t(),
          kernel: Nx.Tensor.t(),
          layout: Layout.t(),
          tied_to: Layer.path() | nil
        }

  @spec choose([Layer.t()], State.tensors(), keyword()) :: [choice()]
  def choose(layers, tensors, opts) do
    except? = exception(opts[:except], layers)

    entries =
      layers
      |> candidates(tensors)
      |> mark_heads()
      |> Enum.reject(&except?.(Layer.name(&1.layer)))
      |> tie()

    heads = for %{head?: true} = entry <- entries, do: owner(entry)

    for %{shape: {_rows, inputs}} = entry <- entries do
      bits = if owner(entry) in heads, do: opts[:head_bits], else: opts[:bits]
      layout = Layout.fit(inputs, bits, opts[:group_size])
      entry |> Map.take([:layer, :kernel, :tied_to]) |> Map.put(:layout, layout)
    end
  end

  defp candidates(layers, tensors) do
    kernel = &tensors[Layer.key(&1, "kernel")]
    present = Enum.filter(layers, kernel)
    by_path = Enum.group_by(present, & &1.path)
    paths = present |> Enum.map(& &1.path) |> Enum.uniq()

    with [] <- for(path <- paths, layer = merge(by_path[path]), do: entry(layer, kernel.(layer))) do
      raise ArgumentError,
            "there is nothing to quantise: the parameters have no kernel " <>
              "of a dense layer or an embedding of this model"
    end
  end

  defp mark_heads(entries) do
    tables = for %{layer: %{kind: :embedding}, shape: shape} <- entries, do: shape

    for %{layer: layer, shape: shape} = entry <- entries,
        do: Map.put(entry, :head?, layer.kind != :embedding and layer.last? and shape in tables)
  end

  defp owner(entry), do: entry.tied_to || entry.layer.path

  defp exception(fun, _layers) when is_function(fun), do: fun

  defp exception(names, layers) do
    with [name | _] <- Enum.uniq(names) -- Enum.map(layers, &Layer.name/1) do
      raise ArgumentError,
            ":except names #{inspect(name)}, but the model has no such layer with parameters"
    end

    &(&1 in names)
  end

  # Nodes of one name share a kernel, so all of them must be able to read it quantised, the same way up.
  defp merge([first | _] = nodes) do
    if Enum.all?(nodes, &(&1.kind && Layer.input_axis(&1) == Layer.input_axis(first))) do
      Enum.find(nodes, &(&1.kind != :embedding)) || first
    end
  end

  defp entry(layer, kernel) do
    if not (Nx.Type.float?(kernel.type) and not Nx.Type.complex?(kernel.type) and
              tuple_size(kernel.shape) == 2) do
      raise ArgumentError,
            "expected the kernel of the layer #{inspect(Layer.name(layer))} to be a matrix of " <>
              "real floats, got: #{Rexla.Value.describe(kernel)}"
    end

    %{layer: layer, kernel: kernel, shape: Layer.matrix_shape(layer, kernel)}
  end

  defp tie(entries) do
    {entries, _owners} =
      Enum.map_reduce(entries, [], fn entry, owners ->
        embedding? = entry.layer.kind == :embedding
        owner = if embedding? or entry.head?, do: Enum.find(owners, &same?(&1, entry))
        owners = if embedding? and owner == nil, do: [entry | owners], else: owners
        {Map.put(entry, :tied_to, owner && owner.layer.path), owners}
      end)

    entries
  end

  # A block sees only its own parameters.
  defp same?(owner, entry) do
    owner.shape == entry.shape and
      Enum.drop(owner.layer.path, -1) == Enum.drop(entry.layer.path, -1) and
      Rounding.equal?(owner.kernel, entry.kernel, Layer.input_axis(entry.layer))
  end
end
