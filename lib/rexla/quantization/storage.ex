defmodule Rexla.Quantization.Storage do
  @moduledoc false
  # A quantised model's parameters as a safetensors file.
  #
  # Safetensors for Elixir reads and writes no metadata, so the manifest is a tensor of UTF-8 JSON:
  #
  #   format_version   1
  #   tensors          for each tensor's name, its key in the model's state
  #   quantized        for each quantised layer, its path, its kernel's type and the layer it is tied to
  #   unused           the paths of layers that had no parameters, such as an idle cross-attention

  alias Rexla.Quantization.{Fit, Layer, Model, State}

  # Safetensors is optional.
  @compile {:no_warn_undefined, Safetensors}
  @dialyzer {:no_unknown, write!: 3, read!: 3}

  @version 1
  @manifest "rexla.quantization"
  @types Map.new([f: 8, f8_e4m3fn: 8, f: 16, bf: 16, f: 32, f: 64], &{Nx.Type.to_string(&1), &1})

  @spec write!(Path.t(), [Layer.t()], State.tensors()) :: :ok
  def write!(path, layers, tensors) do
    need_safetensors!()
    plan = Model.plan(layers)

    if plan == %{} or
         not Enum.all?(plan, fn {own, %{tied_to: tied}} -> tensors[(tied || own) ++ ["codes"]] end),
       do:
         raise(
           ArgumentError,
           "expected the model and the parameters that Rexla.Quantization.quantize/3 returned, " <>
             "with at least one quantised layer"
         )

    if Enum.any?(Map.values(tensors), &is_struct(&1.data, Nx.TemplateBackend)),
      do: raise(ArgumentError, "cannot save templates: the parameters have no values")

    keys = names(Map.keys(tensors))
    present = Fit.layer_paths(tensors)

    manifest = %{
      format_version: @version,
      tensors: keys,
      quantized:
        for(
          {layer, entry} <- Enum.sort(plan),
          do: %{path: layer, type: Nx.Type.to_string(entry.type), tied_to: entry.tied_to}
        ),
      unused:
        for(
          %{path: layer} <- layers,
          layer not in present,
          plan[layer] == nil,
          uniq: true,
          do: layer
        )
    }

    manifest = Nx.from_binary(JSON.encode!(manifest), :u8, backend: Nx.BinaryBackend)
    named = Map.new(keys, fn {name, key} -> {name, tensors[key]} end)
    partial = "#{path}.#{System.unique_integer([:positive])}.part"

    try do
      Safetensors.write!(partial, Map.put(named, @manifest, manifest))
      File.rename!(partial, path)
    after
      File.rm(partial)
    end
  end

  # Keys joined with dots. Layers' names have dots too, so two keys may need telling apart.
  defp names(keys) do
    for {name, same} <- keys |> Enum.sort() |> Enum.group_by(&Layer.name/1),
        {key, index} <- Enum.with_index(same),
        into: %{},
        do: {if(index == 0 and name != @manifest, do: name, else: "#{name}##{index}"), key}
  end

  @doc "Reads the file, once it is known to fit a model of these layers."
  @spec read!(Path.t(), [Layer.t()], module() | {module(), keyword()}) ::
          {Model.plan(), State.tensors()}
  def read!(path, layers, backend) do
    need_safetensors!()
    check_header!(path)
    lazy = readable!(path, fn -> Safetensors.read!(path, lazy: true) end)
    manifest = manifest!(path, lazy[@manifest])

    {plan, stored, templates, unused} =
      readable!(path, fn ->
        stored = Map.new(manifest["tensors"], fn {name, key} -> {key, Map.fetch!(lazy, name)} end)

        plan =
          Map.new(
            manifest["quantized"],
            &{&1["path"], %{type: Map.fetch!(@types, &1["type"]), tied_to: &1["tied_to"]}}
          )

        {plan, stored, Map.new(stored, fn {key, tensor} -> {key, Nx.to_template(tensor)} end),
         MapSet.new(manifest["unused"])}
      end)

    if reason = Fit.mismatch(layers, plan, templates, unused),
      do: raise(ArgumentError, "#{path} holds another model: #{reason}")

    {plan,
     Map.new(stored, fn {key, tensor} ->
       {key, Nx.backend_transfer(load!(path, tensor), backend)}
     end)}
  end

  # Safetensors would allocate as much as the first eight bytes of any file say.
  defp check_header!(path) do
    size = File.stat!(path).size

    case File.open!(path, [:read, :raw], &:file.read(&1, 9)) do
      {:ok, <<header::little-64, "{">>} when header + 8 <= size -> :ok
      _ -> damaged!(path)
    end
  end

  defp manifest!(path, nil),
    do: raise(ArgumentError, "#{path} was not written by Rexla.Quantization.save!/3")

  defp manifest!(path, tensor) do
    case JSON.decode(Nx.to_binary(load!(path, tensor))) do
      {:ok, %{"format_version" => @version} = manifest} ->
        manifest

      {:ok, %{"format_version" => version}} ->
        raise ArgumentError,
              "#{path} has format version #{inspect(version)}, and this Rexla reads version #{@version}"

      _ ->
        damaged!(path)
    end
  end

  defp load!(path, tensor),
    do:
      readable!(path, fn ->
        Nx.with_default_backend(Nx.BinaryBackend, fn -> Nx.to_tensor(tensor) end)
      end)

  # Safetensors fails on a bad file with whichever exception it meets first.
  defp readable!(path, fun) do
    fun.()
  rescue
    _ -> damaged!(path)
  end

  @spec damaged!(Path.t()) :: no_return()
  defp damaged!(path),
    do: raise(ArgumentError, "#{path} is truncated, damaged or not a safetensors file")

  defp need_safetensors! do
    if not Code.ensure_loaded?(Safetensors),
      do:
        raise(
          ~s(saving and loading need Safetensors: add {:safetensors, "~> 0.1.3"} to your dependencies)
        )
  end
end
