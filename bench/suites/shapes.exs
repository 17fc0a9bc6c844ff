defmodule Bench.Shapes do
  @moduledoc "Rows for single kernels and gradients, from their sizes."

  import Bench.Row, only: [floats: 1, floats: 2, floats: 3, integers: 2, weights: 2, bytes: 1]
  alias Bench.Row

  @type entry :: {atom(), [pos_integer()], keyword()}

  @doc """
  A row for each `{workload, sizes, fields}`. Fields that `Bench.Row` lacks are the workload's
  options, but for `:label`. Tiny sizes keep what was small, and equal sizes stay equal.
  """
  @spec rows([entry()], boolean(), keyword()) :: [Row.t()]
  def rows(table, tiny?, common) do
    for {workload, sizes, fields} <- table do
      {label, fields} = Keyword.pop(Keyword.merge(common, fields), :label, words(workload))
      {fields, options} = Keyword.split(fields, Map.keys(%Row{}))
      type = Keyword.get(fields, :type, :f32)
      shown = if type == :f32 and fields[:precision] == :default, do: :tf32, else: type
      name = "#{label} #{shown} #{Enum.join(sizes, "x")}"
      sizes = if tiny?, do: Enum.map(sizes, &shrink/1), else: sizes
      {inputs, implied} = describe(workload, sizes, type, Map.new(options))
      Row.new(name, workload, inputs, [options: Map.new(options)] ++ implied ++ fields)
    end
  end

  @doc "The gradients of attention, plain and causal, for the CPU and a GPU alike."
  @spec attention_gradients(keyword()) :: [entry()]
  def attention_gradients(fields) do
    for sizes <- [[1, 2048, 8, 64], [16, 512, 12, 32]], causal? <- [false, true] do
      label = "#{if causal?, do: "causal "}attention gradients"
      {:attention_gradients, sizes, [label: label, causal: causal?] ++ fields}
    end
  end

  defp words(workload), do: String.replace("#{workload}", "_", " ")

  defp shrink(size) when size <= 8, do: size
  defp shrink(size), do: 9 + rem(size, 11)

  defp describe(workload, shape, type, _options) when workload in [:gelu, :softmax],
    do: passes([floats(shape, type, spread: 4.0)], 2)

  defp describe(workload, shape, type, _options) when workload in [:copy, :transpose],
    do: passes([floats(shape, type)], 2, check: :exact)

  defp describe(:transpose_add, [m, n], type, _options),
    do: passes([floats([m, n], type), floats([n, m], type)], 3, check: :exact)

  defp describe(:layer_norm, shape, type, _options) do
    row = floats([List.last(shape)], type)
    passes([floats(shape, type), row, row], 2)
  end

  # Off centre, so that no sum cancels to less than its own rounding.
  defp describe(:sum, shape, type, _options), do: passes([floats(shape, type, centre: 0.25)], 1)

  defp describe(:cumulative_sum, shape, type, _options),
    do: passes([floats(shape, type, centre: 0.25)], 2)

  defp describe(:product, [m, k, 1], type, _options),
    do: passes([floats([m, k], type), floats([k], type)], 1)

  defp describe(:product, [1, k, n], type, _options) do
    matrix = floats([k, n], type)
    {[floats([k], type), matrix], work: {:bytes, bytes(matrix)}}
  end

  defp describe(workload, sizes, type, _options) when workload in [:product, :batched_product] do
    {batch, [m, k, n]} = Enum.split(sizes, -3)
    inputs = [floats(batch ++ [m, k], type), floats(batch ++ [k, n], type)]
    {inputs, work: {:flops, 2 * Enum.product(sizes)}}
  end

  defp describe(:codebook_product, [m, k, n], type, _options) do
    inputs = [floats([m, k], type), Row.integers([n, k], 0..15, :s8), floats([16], type)]
    {inputs, work: {:bytes, n * k}}
  end

  defp describe(:stacked_product, [m, bytes, n], type, _options) do
    inputs = [floats([m, 4 * bytes], type), Row.integers([n, bytes], -128..127, :s8)]
    {inputs, work: {:bytes, n * bytes}}
  end

  defp describe(:integer_product, [m, k, n], type, _options) do
    inputs = for shape <- [[m, k], [k, n]], do: Row.integers(shape, -128..127, type)
    {inputs, check: :exact, work: {:flops, 2 * m * k * n}}
  end

  defp describe(:attention, [_batch, tokens, _heads, _depth] = shape, type, _options) do
    input = floats(shape, type, spread: 1.7)
    {[input, input, input], work: {:flops, 4 * tokens * Enum.product(shape)}}
  end

  # Two products forward and four backward, of which a causal mask leaves half.
  defp describe(:attention_gradients, shape, type, options) do
    {inputs, work: {:flops, forward}} = describe(:attention, shape, type, options)
    flops = if options.causal, do: div(3 * forward, 2), else: 3 * forward
    {inputs ++ [floats(shape, type)], work: {:flops, flops}}
  end

  # With no output channels given, it is depthwise.
  defp describe(:conv, [batch, side, window, channels], type, options),
    do: convolution([batch, side, side, channels], [window, window, 1, channels], type, options)

  defp describe(:conv, [batch, side, window, from, to], type, options),
    do: convolution([batch, side, side, from], [window, window, from, to], type, options)

  defp describe(:conv_channels_first, [batch, side, window, from, to] = sizes, type, _options) do
    {[_image, filter], work} = describe(:conv, sizes, type, %{stride: 1})
    filter = floats([to, from, window, window], type, spread: filter.spread)
    {[floats([batch, from, side, side], type), filter], work}
  end

  defp describe(:conv_gradients, [batch, side | _] = sizes, type, options) do
    {inputs, work: {:flops, flops}} = describe(:conv, sizes, type, options)
    side = div(side - 1, options.stride) + 1
    {inputs ++ [floats([batch, side, side, List.last(sizes)], type)], work: {:flops, 2 * flops}}
  end

  defp describe(workload, shape, type, _options) when workload in [:sort, :argsort],
    do: {[floats(shape, type)], check: :exact}

  # The indices of equal values may come in any order, and singular vectors with either sign.
  defp describe(:top_k, shape, type, _options),
    do: passes([floats(shape, type)], 1, check: :exact, outputs: [0])

  defp describe(:svd, shape, type, _options), do: {[floats(shape, type)], outputs: [1]}

  defp describe(:gather, [rows, width, count], type, _options) do
    inputs = [floats([rows, width], type), integers([count], 0..(rows - 1))]
    {inputs, check: :exact, work: {:bytes, 2 * bytes(floats([count, width], type))}}
  end

  # Deciles need a few thousand numbers.
  defp describe(workload, [size], _type, _options) when workload in [:uniform, :normal],
    do: {[integers([], 1..1)], check: :distribution, options: %{size: max(size, 4096)}}

  defp describe(:fft, shape, type, _options), do: {[floats(shape, type)], []}

  defp describe(:cholesky, [n], type, _options),
    do: {[definite(n, type)], work: {:flops, div(n ** 3, 3)}}

  defp describe(:lu, [n], type, _options),
    do: {[definite(n, type)], work: {:flops, div(2 * n ** 3, 3)}}

  defp describe(:qr, [n], type, _options),
    do: {[definite(n, type)], work: {:flops, div(8 * n ** 3, 3)}}

  defp describe(:triangular_solve, [n, sides], type, _options),
    do: {[definite(n, type), floats([n, sides], type)], work: {:flops, n * n * sides}}

  # It stays far from its fixed point, so that the number of steps shows in the result.
  defp describe(:loop, [steps, size], _type, _options) do
    factor = floats([size], :f32, centre: 0.99995, spread: 0.00004)
    {[floats([size]), factor, floats([size])], options: %{steps: steps}, stages: 32}
  end

  defp describe(:add, shape, type, _options),
    do: {[floats(shape, type), floats(shape, type)], mode: :eager}

  defp describe(:add_each, [count], type, _options),
    do: {for(n <- 1..count, do: floats([n + 1, 37], type)), mode: :eager, timed: :first}

  defp passes([x | _] = inputs, count, fields \\ []),
    do: {inputs, [work: {:bytes, count * bytes(x)}] ++ fields}

  defp convolution([batch, side, _, _] = image, filter, type, %{stride: stride}) do
    flops = 2 * batch * (div(side - 1, stride) + 1) ** 2 * Enum.product(filter)
    {[floats(image, type), weights(filter, type)], work: {:flops, flops}}
  end

  defp definite(n, type), do: floats([n, n], type, diagonal: 4 * ceil(:math.sqrt(n)))
end
