defmodule Rexla.Quantization.State do
  @moduledoc false
  # An `Axon.ModelState` as a flat map of tensors, and back.

  alias Rexla.Quantization.Layer

  @type tensors :: %{Layer.path() => Nx.Tensor.t()}

  @spec flatten(term()) :: tensors()
  def flatten(state) when is_struct(state, Axon.ModelState), do: flatten(state.data)
  def flatten(data) when is_map(data) and not is_struct(data), do: Map.new(leaves(data, []))

  def flatten(other),
    do: raise(ArgumentError, "expected an Axon.ModelState, got: #{inspect(other, limit: 5)}")

  defp leaves(%Nx.Tensor{} = tensor, path), do: [{path, tensor}]

  defp leaves(%{} = map, path) when not is_struct(map),
    do: Enum.flat_map(map, fn {key, value} -> leaves(value, path ++ [key]) end)

  defp leaves(other, path) do
    raise ArgumentError,
          "expected the parameter #{inspect(Layer.name(path))} to be a tensor, got: #{inspect(other, limit: 5)}"
  end

  @doc "The state of a model with these layers. What `previous` had frozen stays frozen."
  @spec new([Layer.t()], tensors(), map()) :: struct()
  def new(layers, tensors, previous) do
    data = nest(tensors)
    frozen = Map.get(previous, :frozen_parameters, %{})
    layers = for layer <- layers, get_in(data, layer.path), do: layer

    struct!(Axon.ModelState,
      data: data,
      parameters: names(layers, fn _path, parameter -> parameter.kind == :parameter end),
      state: names(layers, fn _path, parameter -> parameter.kind == :state end),
      frozen_parameters: names(layers, &(&2.frozen or &2.name in List.wrap(get_in(frozen, &1))))
    )
  end

  defp names(layers, keep?) do
    for(
      %{path: path, node: node} <- layers,
      parameter <- node.parameters,
      keep?.(path, parameter),
      uniq: true,
      do: {path, parameter.name}
    )
    |> Enum.group_by(&elem(&1, 0), &elem(&1, 1))
    |> nest()
  end

  defp nest(entries) do
    Enum.reduce(entries, %{}, fn {path, value}, tree ->
      put_in(tree, Enum.map(path, &Access.key(&1, %{})), value)
    end)
  end
end
