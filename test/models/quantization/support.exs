Code.require_file("../support.exs", __DIR__)

defmodule Rexla.Models.Quantized do
  @moduledoc false
  # Reads quantised weights with plain Elixir, so that tests do not trust the code that they check.

  alias Rexla.Models

  @compile {:no_warn_undefined, [Axon, Bumblebee]}

  @doc "The matrix that a layer's codes and scales stand for, with the groups along its last axis."
  def matrix(%{"codes" => codes, "scales" => scales}) do
    values =
      case codes.type do
        {:s, 8} ->
          Nx.to_flat_list(codes)

        {:s, 32} ->
          for <<high::4, low::4 <- Nx.to_binary(codes)>>, code <- [low, high], do: code - 8
      end

    values
    |> Enum.chunk_every(div(length(values), Nx.size(scales)))
    |> Enum.zip_with(Nx.to_flat_list(scales), fn group, scale ->
      Enum.map(group, &(&1 * scale))
    end)
    |> Rexla.Case.plain(:f32)
    |> Nx.reshape({elem(codes.shape, 0), :auto})
  end

  @doc """
  `params` with each kernel replaced by what `quantized` has for it. `ties` gives the layer that holds a
  tied layer's weights. A square kernel is taken for a dense layer's.
  """
  def dequantized(params, quantized, ties \\ %{}),
    do: %{params | data: replace(params.data, quantized.data, ties)}

  defp replace(layers, quantized, ties) do
    Map.new(layers, fn {name, layer} ->
      case {layer, quantized[Map.get(ties, name, name)]} do
        {%{"kernel" => kernel}, %{"codes" => _} = stored} ->
          {name, %{layer | "kernel" => like(matrix(stored), kernel)}}

        {%Nx.Tensor{}, _} ->
          {name, layer}

        {_, inner} ->
          {name, replace(layer, inner, ties)}
      end
    end)
  end

  defp like(%{shape: {n, k}} = matrix, kernel) do
    matrix = if kernel.shape == {k, n}, do: Nx.transpose(matrix), else: matrix
    Nx.as_type(matrix, kernel.type)
  end

  @doc "A small Llama whose head equals its embedding, as Bumblebee loads tied weights."
  def llama(overrides \\ [], opts \\ []) do
    spec = Models.spec(:llama, Keyword.merge([hidden_size: 32, intermediate_size: 48], overrides))
    model = Bumblebee.build_model(spec, opts)
    params = Models.params(model, Map.delete(Models.prompt(3), "seed"))
    [{head, table}] = Map.to_list(ties())
    %{spec: spec, model: model, params: put_in(params.data[head], params.data[table])}
  end

  def ties, do: %{"language_modeling_head.output" => "embedder.token_embedding"}

  @doc "The model's output, compiled by Rexla."
  def predict(model, params, input) do
    {_init, predict} = Axon.build(model)
    Models.compiled(predict, [params, input])
  end

  @doc "The model's output on `Nx.BinaryBackend`."
  def reference(model, params, input) do
    {_init, predict} = Axon.build(model)
    Models.expected(predict, [params, input])
  end
end
