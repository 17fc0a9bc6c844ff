defmodule Bench.CPU do
  @moduledoc "The rows and targets for kernels on the CPU. `Bench.Extents` draws sizes near these."

  import Bench.Target
  alias Bench.{Extents, Networks, Shapes}

  @probes [
    {:copy, [16_384, 4096], sides: [:torch, :jax]},
    {:product, [2048, 2048, 2048], label: "peak product"}
  ]

  @dense [
    {:gelu, [2048, 2048], []},
    {:gelu, [333, 1001], []},
    {:softmax, [2048, 2048], []},
    {:softmax, [20_011, 77], []},
    {:softmax, [8, 50_257], []},
    {:layer_norm, [4096, 768], []},
    {:layer_norm, [9973, 101], []},
    {:sum, [4096, 4096], label: "sum of rows", axes: [1]},
    {:sum, [100_003, 13], label: "sum of rows", axes: [1]},
    {:sum, [4096, 4096], label: "sum of columns", axes: [0]},
    {:sum, [100_003, 13], label: "sum of columns", axes: [0]},
    {:transpose, [2048, 2048], axes: [1, 0]},
    {:transpose, [1001, 3001], axes: [1, 0]},
    {:transpose, [8, 57, 57, 67], axes: [0, 3, 1, 2]},
    {:transpose_add, [2048, 2048], label: "transpose and add"},
    {:product, [1024, 1024, 1024], []},
    {:product, [509, 1021, 767], []},
    {:product, [8, 2048, 2048], label: "skinny product"},
    {:product, [20_000, 129, 17], label: "skinny product"},
    {:product, [768, 768, 768], type: :f64},
    {:product, [301, 517, 211], type: :f64},
    {:product, [512, 512, 512], type: :bf16, precision: :default},
    {:product, [2048, 2048, 2048], type: :bf16, precision: :default},
    {:product, [33, 1001, 515], type: :bf16, precision: :default},
    {:integer_product, [1024, 1024, 1024], label: "product into s32", type: :s8, group: :int8},
    {:batched_product, [96, 64, 64, 64], []},
    {:batched_product, [4099, 7, 9, 5], []},
    {:product, [4096, 4096, 1], label: "matrix-vector"},
    {:product, [1, 1531, 5003], label: "matrix-vector"},
    {:product, [2048, 2048, 1], label: "matrix-vector", type: :f64},
    {:product, [4096, 4096, 1], label: "matrix-vector", type: :bf16},
    {:attention, [8, 128, 12, 64], []},
    {:attention, [1, 1024, 8, 64], []},
    {:attention, [3, 197, 5, 40], []},
    {:conv, [8, 56, 3, 64, 64], stride: 1},
    {:conv_channels_first, [8, 56, 3, 64, 64], []},
    {:conv, [3, 45, 3, 37, 51], label: "conv stride 2", stride: 2},
    {:conv, [8, 28, 1, 512, 128], stride: 1},
    {:conv, [1, 13, 1, 1001, 250], stride: 1},
    {:conv, [8, 56, 3, 144], label: "depthwise conv", stride: 1},
    {:conv, [2, 37, 5, 67], label: "depthwise conv stride 2", stride: 2},
    {:conv_gradients, [8, 28, 3, 64, 64], stride: 1},
    {:conv_gradients, [5, 31, 3, 19, 45], label: "conv gradients stride 2", stride: 2},
    {:conv_gradients, [16, 64, 5, 3, 32], label: "conv gradients stride 2", stride: 2},
    {:conv_gradients, [8, 56, 3, 144], label: "depthwise conv gradients stride 2", stride: 2},
    {:gather, [30_522, 384, 8192], []},
    {:gather, [1_000_003, 3, 200_000], []},
    {:loop, [10_000, 16], label: "while"},
    {:loop, [10_000, 1], label: "while"}
  ]

  @routines [
    {:sort, [500_000], []},
    {:sort, [1001, 333], []},
    {:argsort, [64, 4099], []},
    {:top_k, [32, 50_257], k: 8},
    {:top_k, [4001, 251], k: 5},
    {:cumulative_sum, [2048, 2048], label: "cumulative sum of rows", axis: 1},
    {:cumulative_sum, [3001, 333], label: "cumulative sum of columns", axis: 0},
    {:cumulative_sum, [1_000_003], axis: 0},
    {:uniform, [4_000_000], label: "random uniform"},
    {:normal, [1_000_003], label: "random normal"},
    {:fft, [256, 4096], []},
    {:fft, [1500, 400], []},
    {:fft, [64, 1009], []},
    {:cholesky, [1024], []},
    {:cholesky, [201], type: :f64},
    {:svd, [256, 256], []},
    {:svd, [501, 67], type: :f64}
  ]

  # Forms that no microkernel dequantises.
  @quantized [
    {:codebook_product, [1, 2048, 2048], []},
    {:stacked_product, [1, 512, 2048], label: "product with stacked 2-bit fields"}
  ]

  # No other row has these shapes, so nothing is compiled for them yet.
  @first_calls [
    {:softmax, [7, 8], label: "first call, softmax"},
    {:layer_norm, [6, 8], label: "first call, layer norm"},
    {:attention, [1, 7, 2, 8], label: "first call, attention"}
  ]

  @threads [
    {:product, [1536, 1536, 1536], label: "threads, product"},
    {:conv, [16, 56, 3, 64, 64], label: "threads, conv", stride: 1},
    {:attention, [2, 1024, 8, 64], label: "threads, attention"}
  ]

  @spec rows(Bench.Options.t()) :: [Bench.Row.t()]
  def rows(%{tiny: tiny?, seed: seed}) do
    rows = &Shapes.rows(&1, tiny?, &2)
    drawn = &Enum.map(&1, fn entry -> Extents.draw(entry, seed) end)
    [height, width] = Extents.draw([4096, 8192], seed, &Enum.product/1)

    List.flatten([
      rows.(@probes, group: :probe),
      rows.(drawn.(@dense), group: :dense),
      for sizes <- [[128, 784, 512, 256, 10], [37, 101, 67, 33, 7]] do
        [batch | widths] = sizes = Extents.draw(sizes, seed, &mlp_work/1)
        name = "MLP training step #{Enum.join(sizes, "x")}"
        widths = if tiny?, do: Enum.map(widths, &min(&1, 12)), else: widths
        Networks.mlp_step(name, batch, widths, group: :dense)
      end,
      rows.(drawn.(@routines), group: :routines),
      rows.(@quantized, group: :quantized),
      rows.([{:add, [16], label: "eager add"}], group: :eager),
      rows.([{:add_each, [20], label: "eager add on new shapes"}], group: :new_shapes),
      rows.(@first_calls, group: :first_calls, timed: :first),
      rows.(growing("small", [height, width]), group: :small, sides: [:rexla]),
      rows.(growing("tenfold", [10 * height, width]), group: :tenfold, sides: [:rexla]),
      rows.(drawn.(@threads), group: :threads, sides: [:two_threads, :one_thread])
    ])
  end

  @spec targets() :: [Bench.Target.t()]
  def targets do
    first = [each: fn result, _ -> speedup(result, [:jax], :first) end]

    [
      new(
        "dense kernels against the faster peer, capped geom. mean",
        [:dense, :int8],
        {:at_least, 1.4},
        "x",
        each: fn result, _ -> faster(result) end,
        combine: &capped_mean/1
      ),
      new(
        "the worst row that is under 90% of the peak",
        [:dense, :int8, :routines],
        {:at_least, 0.85},
        "x",
        each: &(faster(&1) && {faster(&1), at_peak?(&1, &2)}),
        combine: &Enum.min(for({ratio, false} <- &1, do: ratio), fn -> nil end)
      ),
      new("the int8 product, against PyTorch", :int8, {:at_least, 1}, "x",
        each: fn result, _ -> speedup(result, [:torch]) end
      ),
      new("a warm eager add, against PyTorch", :eager, {:at_least, 1}, "x",
        each: fn result, _ -> speedup(result, [:torch]) end
      ),
      new("an eager op on a new shape, against JAX", :new_shapes, {:at_least, 100}, "x", first),
      new(
        "the first call of a jitted function, against JAX",
        :first_calls,
        {:at_least, 10},
        "x",
        first
      ),
      new("the time for ten times the data", :tenfold, {:at_most, 12}, "x",
        each: &growth/2,
        combine: &Enum.max/1
      ),
      new("two threads against one", :threads, {:at_least, 1.8}, "x",
        each: fn result, _ ->
          ratio(seconds(result, :one_thread), seconds(result, :two_threads))
        end
      )
    ]
  end

  defp faster(result), do: speedup_over_all(result, [:jax, :torch])

  # The probe is of f32. Narrower types have higher peaks, which nothing here measures.
  defp at_peak?(%{row: %{work: {:flops, _}, type: type}}, _results) when type in [:bf16, :s8],
    do: false

  defp at_peak?(result, results), do: (percent_of_peak(result, results) || 0) >= 90

  defp mlp_work([batch | widths]),
    do: batch * Enum.sum(Enum.zip_with(widths, tl(widths), &*/2))

  # Even the small ones read about 128 MiB, to be out of cache.
  defp growing(size, shape) do
    for {workload, options} <- [gelu: [], softmax: [], sum: [axes: [0]]],
        do: {workload, shape, [label: "growth, #{size} #{workload}"] ++ options}
  end

  defp growth(%{row: %{workload: workload}} = result, results) do
    small = Enum.find(results, &match?(%{row: %{group: :small, workload: ^workload}}, &1))
    ratio(seconds(result, :rexla), seconds(small, :rexla))
  end
end
