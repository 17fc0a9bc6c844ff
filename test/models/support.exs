Code.require_file("../../examples/support.exs", __DIR__)

defmodule Rexla.Models do
  @moduledoc false
  # Small models with seeded random weights, which are made without Rexla, and their comparison
  # with `Nx.BinaryBackend`.

  import ExUnit.Assertions
  alias Bumblebee.Text.Generation
  alias Nx.Defn.Composite

  @compile {:no_warn_undefined, [Axon, Axon.ModelState, Bumblebee, Generation]}

  @language [architecture: :for_causal_language_modeling, vocab_size: 23, max_positions: 64]
  @layers [hidden_size: 16, intermediate_size: 24, num_blocks: 2, num_attention_heads: 4]
  @translator [architecture: :for_conditional_generation, vocab_size: 23, hidden_size: 16]
  @side [num_blocks: 1, num_attention_heads: 2]

  @doc "The Bumblebee specification of a small model, with `overrides` to its options."
  def spec(name, overrides \\ []) do
    {module, options} = options(name)
    Bumblebee.configure(module, Keyword.merge(options, overrides))
  end

  defp options(:gpt2), do: {Bumblebee.Text.Gpt2, @language ++ @layers}

  defp options(:llama),
    do: {Bumblebee.Text.Llama, [num_key_value_heads: 2] ++ @language ++ @layers}

  defp options(:whisper) do
    {Bumblebee.Audio.Whisper,
     [feature_size: 6] ++
       @translator ++ sides([max_positions: 10, intermediate_size: 24] ++ @side)}
  end

  defp options(:t5) do
    {Bumblebee.Text.T5,
     [attention_head_size: 8, intermediate_size: 24] ++ @translator ++ sides(@side)}
  end

  defp options(:bart) do
    {Bumblebee.Text.Bart,
     [max_positions: 64] ++ @translator ++ sides([intermediate_size: 24] ++ @side)}
  end

  defp options(:resnet) do
    {Bumblebee.Vision.ResNet,
     architecture: :for_image_classification,
     embedding_size: 4,
     hidden_sizes: [8, 16],
     depths: [2, 1],
     num_labels: 5}
  end

  defp sides(options) do
    for side <- [:encoder, :decoder],
        {option, value} <- options,
        do: {:"#{side}_#{option}", value}
  end

  @doc "Bumblebee's generation function. Unless `config` has an end token, it runs to its length."
  def generator(model, spec, config, opts \\ []) do
    tokens = [pad_token_id: 0, bos_token_id: 1, eos_token_id: spec.vocab_size]
    config = Bumblebee.configure(Bumblebee.Text.GenerationConfig, Keyword.merge(tokens, config))
    Generation.build_generate(model, spec, config, opts)
  end

  @doc "The inputs of a generation function for one prompt of `length` tokens."
  def prompt(length) do
    ones = Rexla.Case.plain([List.duplicate(1, length)], :u32)
    %{"input_ids" => ones, "attention_mask" => ones, "seed" => Rexla.Case.plain([1], :s64)}
  end

  @doc "Templates of the parameters of `model`."
  def templates(model, input, opts \\ []) do
    {init, _predict} = Axon.build(model, opts)
    state = Nx.Defn.debug_expr_apply(init, [input, Axon.ModelState.empty()])
    Composite.traverse(state, &Nx.template(&1.shape, &1.type))
  end

  @doc "Parameters that keep activations near 1 in size. Biases and norms' scales are random too."
  def params(model, input, opts \\ []) do
    {random, opts} = Keyword.pop(opts, :random, &random/3)
    update_in(templates(model, input, opts).data, &fill(&1, [], random))
  end

  defp fill(%Nx.Tensor{type: {:u, 32}}, ["key" | _], _random), do: Rexla.Case.plain([0, 7], :u32)

  defp fill(%Nx.Tensor{shape: shape, type: type}, [name | _] = path, random) do
    {middle, spread} =
      cond do
        name in ~w(gamma weight var) -> {1, 0.1}
        tuple_size(shape) == 1 -> {0, 0.1}
        true -> {0, (elem(shape, tuple_size(shape) - 1) / Tuple.product(shape)) ** 0.5}
      end

    random.(shape, path, middle: middle, spread: spread, type: type)
  end

  defp fill(%{} = layer, path, random),
    do: Map.new(layer, fn {name, inner} -> {name, fill(inner, [name | path], random)} end)

  @doc "Normally distributed numbers on `Nx.BinaryBackend`. Any term is a seed."
  def random(shape, seed, opts \\ []) do
    {middle, variance} = {Keyword.get(opts, :middle, 0), Keyword.get(opts, :spread, 1) ** 2}
    state = :rand.seed_s(:exsss, :erlang.phash2(seed))
    draw = fn _, state -> :rand.normal_s(middle, variance, state) end
    {numbers, _} = Enum.map_reduce(1..Tuple.product(shape), state, draw)
    numbers |> Rexla.Case.plain(Keyword.get(opts, :type, :f32)) |> Nx.reshape(shape)
  end

  @doc "What `fun` gives on `Nx.BinaryBackend`."
  def expected(fun, args, opts \\ []) do
    opts = [compiler: Nx.Defn.Evaluator] ++ opts
    Rexla.Case.reference(&Nx.Defn.jit_apply/3, [fun, args, opts])
  end

  @doc "What `fun` gives when Rexla compiles it for the default client."
  def compiled(fun, args, opts \\ []),
    do: Rexla.jit_apply(fun, args, [precision: :highest] ++ opts)

  @doc "The most bytes that the default client holds while `fun` runs, beyond those it held before."
  def extra_peak(fun) do
    client = Rexla.Client.fetch!()
    before = allocated()
    Rexla.Client.reset_peak_memory(client)
    fun.()
    Rexla.Client.get_memory_statistics(client).peak - before
  end

  @doc "The bytes that the default client holds, without this process's dead buffers."
  def allocated do
    client = Rexla.Client.fetch!()
    :erlang.garbage_collect()
    Rexla.Client.synchronize(client)
    Rexla.Client.get_memory_statistics(client).allocated
  end

  @doc "Checks each tensor of a container: integers exactly, floats relative to their largest."
  def assert_within(found, expected, bound) do
    [found, expected] = Enum.map([found, expected], &Composite.flatten_list(List.wrap(&1)))
    assert Enum.map(found, & &1.shape) == Enum.map(expected, & &1.shape)

    for {found, expected} <- Enum.zip(found, expected) do
      if Nx.Type.float?(expected.type),
        do: assert(Examples.relative_error(found, expected) <= bound),
        else: assert(Nx.to_flat_list(found) == Nx.to_flat_list(expected))
    end
  end
end
