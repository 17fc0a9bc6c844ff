defmodule Bench.GPU do
  @moduledoc "The rows and targets for a GPU. The sizes and the absolute targets suit an H100."

  import Bench.Target
  alias Bench.{Networks, Row, Shapes}

  # Calls go round enough sets of inputs to fill this, which is over twice an H100's L2 cache.
  @past_cache 2 ** 27

  @spec rows(Bench.Options.t()) :: [Row.t()]
  def rows(%{tiny: tiny?}) do
    kernels = &for(row <- Shapes.rows(&1, tiny?, []), do: past_cache(row, tiny?))
    eager = Shapes.rows([{:add, [16], label: "eager add"}], tiny?, group: :eager)

    # The many convolutions come last, where running out of time costs the fewest targets.
    kernels.(streams() ++ products()) ++
      eager ++ networks(tiny?) ++ kernels.(others()) ++ kernels.(convolutions())
  end

  @spec targets() :: [Bench.Target.t()]
  def targets do
    copy = &new("#{&1}, of copy bandwidth", &2, {:at_least, &3}, "%", each: &4)
    cublas = [each: fn result, _ -> times(speedup(result, [:torch]), 100) end]
    teraflops = [each: fn result, _ -> times(rate(result), 1.0e-12) end]
    cudnn = [each: &weighted/2, combine: &total/1]
    warm = [each: fn result, _ -> speedup(result, [:jax]) end]
    first = [each: fn result, _ -> speedup(result, [:jax], :first) end]
    networks = [bert: "BERT-base forward", gpt2: "GPT-2 decoding step", cnn: "CNN training step"]

    List.flatten([
      for group <- [:elementwise, :reductions, :softmax, :"layer norm", :transpose] do
        copy.(group, group, 90, &percent_of_peak/2)
      end,
      new("bf16 products, of cuBLAS", :bf16, {:at_least, 90}, "%", cublas),
      new("TF32 products, of cuBLAS", :tf32, {:at_least, 90}, "%", cublas),
      new("f32 product at the highest precision, of cuBLAS", :f32, {:at_least, 85}, "%", cublas),
      copy.("matrix-vector", :matrix_vector, 80, &percent_of_peak/2),
      new("attention, bf16, 4,096 tokens", :attention, {:at_least, 335}, " TFLOP/s", teraflops),
      new("ResNet-50's convolutions, TF32, of cuDNN", :conv_f32, {:at_least, 70}, "%", cudnn),
      new("ResNet-50's convolutions, bf16, of cuDNN", :conv_bf16, {:at_least, 70}, "%", cudnn),
      for(
        {group, name} <- networks,
        do: new("#{name}, against JAX", group, {:at_least, 1}, "x", warm)
      ),
      for {group, name} <- networks do
        new("#{name}, first call, against JAX", group, {:at_least, 5}, "x", first)
      end,
      new("a warm eager op, pipelined", :eager, {:at_most, 5}, " us",
        each: fn result, _ -> times(seconds(result, :rexla), 1.0e6) end
      )
    ])
  end

  defp streams do
    large = [32_768, 4096]

    [
      {:copy, large, group: :probe, sides: [:torch, :jax]},
      {:gelu, large, group: :elementwise},
      {:sum, large, group: :reductions, label: "sum of rows", axes: [1]},
      {:sum, large, group: :reductions, label: "sum of columns", axes: [0]},
      {:sum, large, group: :reductions, label: "sum of all", axes: [0, 1]},
      {:softmax, large, group: :softmax},
      {:layer_norm, large, group: :"layer norm"},
      {:transpose, large, group: :transpose, axes: [1, 0]}
    ]
  end

  defp products do
    List.flatten([
      for(
        n <- [4096, 8192],
        do: {:product, [n, n, n], group: :bf16, type: :bf16, precision: :default}
      ),
      for(n <- [4096, 8192], do: {:product, [n, n, n], group: :tf32, precision: :default}),
      {:product, [4096, 4096, 4096], group: :f32},
      for type <- [:f32, :bf16], sizes <- [[16_384, 16_384, 1], [1, 16_384, 16_384]] do
        {:product, sizes, group: :matrix_vector, label: "matrix-vector", type: type}
      end,
      for sizes <- [[4, 4096, 32, 64], [4, 4096, 16, 128]] do
        {:attention, sizes, group: :attention, type: :bf16, precision: :default}
      end
    ])
  end

  # Ragged and small shapes, and the routines. They have no target, and show where the cliffs are.
  defp others do
    bf16 = [type: :bf16, precision: :default]
    tf32 = [precision: :default]
    gradients = Shapes.attention_gradients([]) ++ Shapes.attention_gradients(bf16)

    for {workload, sizes, fields} <- [
          {:gelu, [32_768, 4096], type: :bf16},
          {:softmax, [4096, 50_257], []},
          {:softmax, [1_000_000, 10], []},
          {:layer_norm, [65_536, 768], type: :bf16},
          {:sum, [1_000_003, 33], label: "sum of columns", axes: [0]},
          {:transpose, [64, 3, 224, 224], axes: [0, 2, 3, 1]},
          {:product, [1, 768, 768], type: :bf16},
          {:product, [1, 4096, 4096], type: :bf16},
          {:product, [1, 1536, 576], type: :bf16},
          {:product, [8, 4096, 4096], bf16},
          {:product, [32, 4096, 4096], bf16},
          {:product, [1001, 1003, 1005], bf16},
          {:product, [3001, 3003, 3005], tf32},
          {:product, [64, 500_000, 64], tf32},
          {:product, [2048, 2048, 2048], type: :f64},
          {:batched_product, [100_000, 4, 4, 4], []},
          {:batched_product, [512, 128, 64, 128], bf16},
          {:attention, [32, 197, 12, 64], bf16},
          {:attention, [8, 1500, 6, 64], tf32},
          {:conv, [64, 56, 3, 144], label: "depthwise conv", stride: 1},
          {:conv_gradients, [64, 28, 3, 128, 128], [stride: 1] ++ tf32},
          {:conv_gradients, [64, 56, 3, 128, 128],
           [label: "conv gradients stride 2", stride: 2] ++ tf32},
          {:sort, [16_000_000], []},
          {:argsort, [4096, 1000], []},
          {:top_k, [32, 50_257], k: 8},
          {:top_k, [100_000, 251], k: 5},
          {:cumulative_sum, [8192, 4096], label: "cumulative sum of rows", axis: 1},
          {:cumulative_sum, [32_000_003], axis: 0},
          {:gather, [50_257, 768, 65_536], []},
          {:normal, [32_000_000], label: "random normal"},
          {:fft, [4096, 4096], []},
          {:fft, [48_000, 400], []},
          {:fft, [16, 1_048_576], []},
          {:cholesky, [2048], []},
          {:lu, [2048], label: "LU"},
          {:qr, [2048], label: "QR"},
          {:triangular_solve, [2048, 512], label: "triangular solve"},
          {:loop, [10_000, 16], label: "while"} | gradients
        ],
        do: {workload, sizes, [group: :others] ++ fields}
  end

  defp networks(tiny?) do
    base = %{width: 768, heads: 12, blocks: 12}
    small = %{width: 16, heads: 2, blocks: 2, words: 50, batch: 2, tokens: 10}
    size = &if(tiny?, do: small, else: Enum.into(&1, base))

    {image, widths} =
      if tiny?, do: {[2, 6, 6, 3], [4, 8]}, else: {[256, 32, 32, 3], [64, 128, 256]}

    fields = &[group: &1, precision: :default, timed: :both]

    [
      Networks.bert(
        "BERT-base forward 32x128",
        size.(words: 30_522, batch: 32, tokens: 128),
        fields.(:bert)
      ),
      Networks.gpt2_step(
        "GPT-2 decoding step 1x1024",
        size.(words: 50_257, batch: 1, tokens: 1024),
        fields.(:gpt2)
      ),
      Networks.cnn_step("CNN training step 256x32x32", image, widths, fields.(:cnn))
    ]
  end

  # JAX tunes each convolution for seconds, and the target is cuDNN's, so it runs only one type.
  defp convolutions do
    layers = resnet50()

    for {type, sides} <- [f32: [:rexla, :jax, :torch], bf16: [:rexla, :torch]],
        {sizes, stride} = layer <- Enum.uniq(layers) do
      fields = [label: "conv stride #{stride}", stride: stride, type: type, precision: :default]
      count = Enum.count(layers, &(&1 == layer))
      {:conv, [64 | sizes], [group: :"conv_#{type}", count: count, sides: sides] ++ fields}
    end
  end

  # Its 53 convolutions, each as `{[side, window, channels in, channels out], stride}`.
  defp resnet50 do
    stages = [
      {56, 64, 64, 1, 3},
      {56, 256, 128, 2, 4},
      {28, 512, 256, 2, 6},
      {14, 1024, 512, 2, 3}
    ]

    [{[224, 7, 3, 64], 2}] ++
      Enum.flat_map(stages, fn {side, from, width, stride, blocks} ->
        later = bottleneck(div(side, stride), 4 * width, width, 1)
        first = [{[side, 1, from, 4 * width], stride} | bottleneck(side, from, width, stride)]
        Enum.concat([first | List.duplicate(later, blocks - 1)])
      end)
  end

  defp bottleneck(side, from, width, stride) do
    widen = {[div(side, stride), 1, width, 4 * width], 1}
    [{[side, 1, from, width], 1}, {[side, 3, width, width], stride}, widen]
  end

  defp past_cache(row, true), do: %{row | copies: 2}

  defp past_cache(row, false),
    do: %{row | copies: min(ceil(@past_cache / Row.bytes(row.inputs)), 128)}

  defp weighted(%{row: %{count: count}} = result, _results) do
    theirs = seconds(result, :torch)
    theirs && {count * seconds(result, :rexla), count * theirs}
  end

  defp total(pairs), do: 100 * Enum.sum_by(pairs, &elem(&1, 1)) / Enum.sum_by(pairs, &elem(&1, 0))
end
