defmodule Bench.Networks do
  @moduledoc "Rows for the workloads of `workloads/networks.exs`, with random weights."

  import Bench.Row, only: [floats: 1, floats: 3, integers: 2, weights: 1]
  alias Bench.Row

  @type size :: %{atom() => pos_integer()}

  @spec bert(String.t(), size(), keyword()) :: Row.t()
  def bert(name, size, fields) do
    shape = [size.batch, size.tokens]
    inputs = [transformer(size), integers(shape, 0..(size.words - 1)), integers(shape, 1..1)]
    work = {:tokens, size.batch * size.tokens}
    Row.new(name, :bert, inputs, [options: %{heads: size.heads}, work: work, stages: 4] ++ fields)
  end

  @doc "One new token, halfway through a cache."
  @spec gpt2_step(String.t(), size(), keyword()) :: Row.t()
  def gpt2_step(name, %{batch: batch, heads: heads} = size, fields) do
    past = floats([batch, size.tokens, heads, div(size.width, heads)])
    half = div(size.tokens, 2)
    ids = integers([batch, 1], 0..(size.words - 1))
    cache = List.duplicate([past, past], size.blocks)
    inputs = [transformer(size), ids, integers([], half..half), cache]
    fields = [options: %{heads: heads}, work: {:tokens, batch}, stages: 4] ++ fields
    Row.new(name, :gpt2_step, inputs, fields)
  end

  @spec mlp_step(String.t(), pos_integer(), [pos_integer()], keyword()) :: Row.t()
  def mlp_step(name, batch, widths, fields) do
    {hidden, [head]} =
      widths |> Enum.chunk_every(2, 1, :discard) |> Enum.map(&layer/1) |> Enum.split(-1)

    data = [floats([batch, hd(widths)]), integers([batch], 0..(List.last(widths) - 1))]
    training(name, :mlp_step, [hidden, head], data, fields)
  end

  @doc "For each of `widths`, two 3 x 3 convolutions, of which the second halves the image."
  @spec cnn_step(String.t(), [pos_integer()], [pos_integer()], keyword()) :: Row.t()
  def cnn_step(name, image, widths, fields) do
    stages =
      for [from, to] <- Enum.chunk_every([List.last(image) | widths], 2, 1, :discard),
          do: [layer([3, 3, from, to]), layer([3, 3, to, to])]

    data = [floats(image), integers([hd(image)], 0..9)]
    training(name, :cnn_step, [stages, layer([List.last(widths), 10])], data, fields)
  end

  @doc "A step with momentum. `data` is the batch and its labels."
  @spec training(String.t(), atom(), list(), list(), keyword()) :: Row.t()
  def training(name, workload, params, data, fields),
    do: Row.new(name, workload, [params, at_rest(params) | data], [stages: 4] ++ fields)

  @doc "Weights and a bias."
  @spec layer([pos_integer()]) :: [Row.input()]
  def layer(shape), do: [weights(shape), floats([List.last(shape)], :f32, spread: 0.1)]

  # With no velocity to start from, the new one is the gradient, which is then compared by itself.
  defp at_rest(params) when is_list(params), do: Enum.map(params, &at_rest/1)
  defp at_rest(param), do: %{param | spread: 0.0}

  defp transformer(%{width: width} = size) do
    norm = [floats([width], :f32, centre: 1.0, spread: 0.1), floats([width], :f32, spread: 0.1)]
    wide = %{up: layer([width, 4 * width]), down: layer([4 * width, width])}
    block = Enum.into([:q, :k, :v, :out], wide, &{&1, layer([width, width])})

    %{
      tokens: floats([size.words, width]),
      positions: floats([size.tokens, width]),
      norm: norm,
      blocks: List.duplicate(Map.merge(block, %{norm1: norm, norm2: norm}), size.blocks)
    }
  end
end
