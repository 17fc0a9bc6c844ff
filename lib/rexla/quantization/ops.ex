defmodule Rexla.Quantization.Ops do
  @moduledoc false
  # What the quantised layers compute. A tied layer is given its codes and scales as one pair.
  # The option `:type` is the type that the layer's kernel had.

  alias Nx.Defn.Expr
  alias Nx.Tensor, as: T
  alias Rexla.Quantization.Layout

  @type weights :: {T.t(), T.t()}

  @spec dense(T.t(), weights(), keyword()) :: T.t()
  def dense(x, weights, opts) do
    {codes, scales, type} = uncast(weights, opts[:type])

    if Nx.rank(x) == 0 or Nx.axis_size(x, -1) != Layout.inputs(codes) do
      raise ArgumentError,
            "the layer's weights are for #{Layout.inputs(codes)} inputs, " <>
              "but it was given a tensor of shape #{inspect(Nx.shape(x))}"
    end

    type = Nx.Type.merge(Nx.type(x), type)
    Nx.dot(Nx.as_type(x, type), [-1], Layout.dequantize(codes, scales, type), [1])
  end

  @spec dense(T.t(), weights() | T.t(), T.t(), keyword()) :: T.t()
  def dense(x, {_, _} = weights, bias, opts), do: Nx.add(dense(x, weights, opts), bias)
  def dense(x, codes, scales, opts), do: dense(x, {codes, scales}, opts)

  @spec dense(T.t(), T.t(), T.t(), T.t(), keyword()) :: T.t()
  def dense(x, codes, scales, bias, opts), do: dense(x, {codes, scales}, bias, opts)

  @spec embedding(T.t(), weights(), keyword()) :: T.t()
  def embedding(ids, weights, opts) do
    {codes, scales, type} = uncast(weights, opts[:type])
    Layout.dequantize(Nx.take(codes, ids), Nx.take(scales, ids), type)
  end

  @spec embedding(T.t(), T.t(), T.t(), keyword()) :: T.t()
  def embedding(ids, codes, scales, opts), do: embedding(ids, {codes, scales}, opts)

  @spec shared(T.t(), T.t(), keyword()) :: weights()
  def shared(codes, scales, _opts), do: {codes, scales}

  # A mixed-precision policy casts every float parameter, and bf16 would cost a scale three bits. So the
  # cast is moved from the scales to the weights, where it was before the layer was quantised.
  defp uncast({codes, scales}, type) do
    case stored(scales) do
      ^scales -> {codes, scales, type}
      stored -> {codes, stored, scales.type}
    end
  end

  defp stored(%T{data: %Expr{op: :as_type, args: [tensor]}}), do: stored(tensor)
  defp stored(tensor), do: tensor
end
