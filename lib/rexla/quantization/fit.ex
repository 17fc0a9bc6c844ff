defmodule Rexla.Quantization.Fit do
  @moduledoc false
  # Whether stored parameters are those of a model. A model's shapes depend on its inputs, which are not
  # known here, so what is compared is the layers' names, their parameters' names, the outputs of each
  # quantised dense layer and the shape of each quantised embedding.

  alias Rexla.Quantization.{Layer, Layout, Model, State}

  @doc "The first difference, in words, or `nil`. The layers in `unused` need no parameters."
  @spec mismatch([Layer.t()], Model.plan(), State.tensors(), MapSet.t()) :: String.t() | nil
  def mismatch(layers, plan, tensors, unused) do
    used = Enum.reject(layers, &MapSet.member?(unused, &1.path))

    expected =
      for layer <- used, key <- keys(layer, plan[layer.path]), into: MapSet.new(), do: key

    found = layer_paths(tensors)

    cond do
      key = Enum.find(expected, &(not MapSet.member?(found, &1))) ->
        "it lacks the parameter #{inspect(Layer.name(key))}"

      key =
          Enum.find(
            Map.keys(tensors),
            &(not Enum.any?(prefixes(&1), fn key -> key in expected end))
          ) ->
        "this model has no parameter #{inspect(Layer.name(key))}"

      true ->
        Enum.find_value(used, &(plan[&1.path] && misshapen(&1, plan[&1.path], tensors)))
    end
  end

  @doc "Every path that leads to a tensor: those of blocks, layers and parameters."
  @spec layer_paths(State.tensors()) :: MapSet.t()
  def layer_paths(tensors),
    do: tensors |> Map.keys() |> Enum.flat_map(&prefixes/1) |> MapSet.new()

  defp prefixes(key), do: for(length <- 1..length(key)//1, do: Enum.take(key, length))

  defp keys(layer, entry) do
    Enum.flat_map(layer.node.parameters, fn
      %{name: "kernel"} when entry != nil and layer.kind != nil ->
        for name <- ~w(codes scales), do: (entry.tied_to || layer.path) ++ [name]

      %{name: name} ->
        [Layer.key(layer, name)]
    end)
  end

  defp misshapen(%{kind: nil}, _entry, _tensors), do: nil

  defp misshapen(layer, entry, tensors) do
    owner = entry.tied_to || layer.path
    name = inspect(Layer.name(layer))

    case Layout.shape(tensors[owner ++ ["codes"]], tensors[owner ++ ["scales"]]) do
      nil ->
        "the codes and scales of the layer #{name} do not belong together"

      {_rows, inputs} = found ->
        [%{template: template} | _] = layer.node.parameters

        kernel =
          if is_function(template), do: template.(Nx.template({1, inputs}, :f32)), else: template

        expected = Layer.matrix_shape(layer, kernel)

        if found != expected,
          do:
            "its layer #{name} has the shape #{inspect(found)}, and this model's #{inspect(expected)}"
    end
  end
end
