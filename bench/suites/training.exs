defmodule Bench.Training do
  @moduledoc """
  The rows and targets for training on the CPU, from `workloads/training.exs`. `size.(full, tiny)`
  picks a size.
  """

  import Bench.Networks, only: [layer: 1, training: 5]
  import Bench.Row, only: [floats: 1, floats: 3, integers: 2, weights: 1]
  import Bench.Target
  alias Bench.{Row, Shapes}

  @spec rows(Bench.Options.t()) :: [Row.t()]
  def rows(%{tiny: tiny?}) do
    size = &if(tiny?, do: &2, else: &1)

    steps =
      for {name, workload, params, batch, options} <- transformers(size) ++ others(size) do
        fields = [options: options, group: :steps, stages: 64, memory: true]
        training(name, workload, params, batch, fields)
      end

    narrow = steps |> Enum.find(&(&1.workload == :encoder_step)) |> in_bf16()

    heads = List.duplicate(floats([1, size.(2048, 9), 8, 64], :f32, spread: 1.7), 3)

    attention = [
      Row.new("attention 1x2048x8x64", :attention, heads, group: :unmasked),
      Row.new("causal attention 1x2048x8x64", :causal_attention, heads, group: :causal)
    ]

    backward = Shapes.rows(Shapes.attention_gradients([]), tiny?, [])
    steps ++ [narrow | gradients(size)] ++ attention ++ backward
  end

  @spec targets() :: [Bench.Target.t()]
  def targets do
    each = fn result, _ -> speedup(result) end

    [
      new("steps against the faster peer, geometric mean", :steps, {:at_least, 1.4}, "x",
        each: each,
        combine: &geometric_mean/1
      ),
      new("the worst step", :steps, {:at_least, 1.0}, "x", each: each),
      new("the worst step's peak memory, of PyTorch's", [:steps, :bf16], {:below, 100}, "%",
        each: fn result, _ -> times(ratio(peak(result, :rexla), peak(result, :torch)), 100) end,
        combine: &Enum.max/1
      ),
      new("causal attention, against unmasked", :causal, {:at_least, 1.7}, "x", each: &masked/2)
    ]
  end

  # It has the bound of a whole network, since that of a step would let any bf16 result pass. The
  # peers' gradients of biases are up to a third off their own in f32, so no vector is compared.
  defp in_bf16(%Row{inputs: [params, velocity | _]} = row) do
    results = Enum.with_index(List.flatten([params, velocity]), 1)
    outputs = [0 | for({%{shape: [_, _]}, place} <- results, do: place)]
    row = %{row | inputs: narrowed(row.inputs), type: :bf16, stages: 4, outputs: outputs}
    %{row | name: row.name <> " in bf16", group: :bf16}
  end

  defp narrowed(inputs) when is_list(inputs), do: Enum.map(inputs, &narrowed/1)
  defp narrowed(%{type: :f32} = input), do: %{input | type: :bf16}
  defp narrowed(input), do: input

  defp masked(result, results) do
    unmasked = Enum.find(results, &match?(%{row: %{group: :unmasked}, faults: []}, &1))
    ratio(seconds(unmasked, :rexla), seconds(result, :rexla))
  end

  defp transformers(size) do
    {width, words, depth} = size.({384, 4096, 6}, {24, 50, 1})
    body = &[floats([&1, width]), List.duplicate(block(width), depth)]
    table = floats([words, width], :f32, spread: 0.1)
    ids = &integers(&1, 0..(words - 1))
    {batch, tokens} = size.({4, 256}, {2, 5})
    text = [ids.([batch, tokens]), ids.([batch * tokens])]
    {side, patch} = size.({224, 16}, {8, 4})

    encoders =
      for {name, [batch, tokens] = shape} <- [
            {"16x128", size.([16, 128], [3, 5])},
            {"4x512", size.([4, 512], [2, 9])}
          ] do
        {"MiniLM's shape #{name}", :encoder_step, [table | body.(tokens)] ++ [layer([width, 4])],
         [[ids.(shape), integers(shape, 1..1)], integers([batch], 0..3)], %{heads: 12}}
      end

    [
      {"GPT 4x256", :gpt_step, [table | body.(tokens)], text, %{heads: 6}},
      {"ViT 4x224x224", :vit_step,
       [weights([patch, patch, 3, width]) | body.(div(side, patch) ** 2)] ++ [layer([width, 10])],
       [floats([4, side, side, 3]), integers([4], 0..9)], %{heads: 6}}
    ] ++ encoders
  end

  defp others(size) do
    {width, side, batch} = size.({64, 128, 16}, {2, 64, 2})
    plain = &[conv(3, &1, &1), conv(3, &1, &1)]
    halving = &[conv(3, &1, 2 * &1), conv(3, 2 * &1, 2 * &1), conv(1, &1, 2 * &1)]
    stages = for times <- [1, 2, 4], do: [halving.(times * width), plain.(2 * times * width)]
    stages = Enum.concat([[plain.(width), plain.(width)] | stages])
    {base, map} = size.({32, [8, 64, 64]}, {2, [2, 8, 8]})
    {steps, cells} = size.({64, 256}, {3, 4})

    [
      {"ResNet-18 16x128x128", :resnet_step, [conv(7, 3, width), stages, layer([8 * width, 10])],
       [floats([batch, side, side, 3]), integers([batch], 0..9)], %{}},
      {"UNet 8x64x64", :unet_step, [unet(3, base, 2), layer([base, 4])],
       [floats(map ++ [3]), integers([Enum.product(map)], 0..3)], %{}},
      {"LSTM 64x32x256", :lstm_step,
       [layer([cells, 4 * cells]), weights([cells, 4 * cells]), layer([cells, 10])],
       [floats([steps, 32, cells]), integers([32], 0..9)], %{}}
    ]
  end

  defp gradients(size) do
    {side, many} = size.({56, 16}, {28, 1})
    {pixels, order} = size.({224, 512}, {32, 9})
    image = &floats([many, &1, &1, 64])
    patches = floats([1, div(pixels, 16), div(pixels, 16), 384])

    [
      Row.new("input gradient of 16x16 patches", :patch_gradient, [
        floats([1, pixels, pixels, 3]),
        weights([16, 16, 3, 384]),
        patches
      ]),
      Row.new(
        "gradient of a 28x28 average pool",
        :average_pool_gradient,
        [image.(side), image.(div(side, 28))],
        options: %{side: 28}
      ),
      Row.new("gradient of a 3x3 max pool", :max_pool_gradient, [
        image.(side),
        image.(div(side, 2))
      ]),
      Row.new("Cholesky 512 with its gradient", :cholesky_gradient, [weights([order, order])],
        stages: 4
      )
    ]
  end

  defp norm(width),
    do: [floats([width], :f32, centre: 1.0, spread: 0.1), floats([width], :f32, spread: 0.1)]

  defp conv(side, from, to), do: [weights([side, side, from, to]) | norm(to)]

  defp block(width) do
    square = layer([width, width])
    attention = [norm(width), square, hd(square), square, square]
    attention ++ [norm(width), layer([width, 4 * width]), layer([4 * width, width])]
  end

  defp unet(from, to, 0), do: [conv(3, from, to)]

  defp unet(from, to, depth),
    do: [
      conv(3, from, to),
      unet(to, 2 * to, depth - 1),
      weights([2, 2, 2 * to, to]),
      conv(3, 2 * to, to)
    ]
end
