Code.require_file("support.exs", __DIR__)

defmodule Rexla.Models.TokenCost do
  @moduledoc false
  # What one more generated token asks of the driver, by the simulator's counters. It needs a VM of
  # its own, with `REXLA_SIM_CONTROL` set.

  import Rexla.Case, only: [plain: 2]
  import Rexla.Models
  alias Nx.Defn.Composite

  @compile {:no_warn_undefined, [Bumblebee, Rexla.Quantization]}

  @counters [
    reads: "calls.cuMemcpyDtoH",
    graphs: "graph_launches",
    loose: "launches",
    updates: "calls.cuGraphExecKernelNodeSetParams",
    sectors: "traffic.dram_sectors_read"
  ]

  # Every forced token lies within the shorter generation.
  @short 6
  @long 10

  @doc """
  The counts for each token of a warm call. Fails unless every call gives the CPU's tokens.

  `config` is added to Bumblebee's generation config. `opts` has overrides to the model's `:spec`,
  and whether to `:stream` each token to a hook.
  """
  def per_token(name, config, opts \\ []) do
    spec = spec(name, Keyword.get(opts, :spec, []))
    model = Bumblebee.build_model(spec)
    params = params(model, spec.__struct__.input_template(spec))
    args = [params, Map.put(inputs(name), "seed", plain([1], :s64))]
    hooks = if opts[:stream], do: %{token: &Nx.to_list(&1.token_id)}, else: %{}

    [short, long] =
      for tokens <- [@short, @long] do
        generate = generator(model, spec, [max_new_tokens: tokens] ++ config)
        warm_call(generate, args, hooks, tokens)
      end

    Map.new(long, fn {counter, count} ->
      {counter, (count - short[counter]) / (@long - @short)}
    end)
  end

  @doc """
  What one more token of a Llama costs with weights of `bits`, or dense ones for `nil`, after a prompt of three
  tokens that is padded to `padded`. It needs `REXLA_CUDA_GRAPHS=off` and `REXLA_SIM_TRAFFIC=keep`.

  Gives the `:launches`, the bytes `:read` from the card's memory, and the `:least` that any program would
  read: the weights but for the embedding, and the filled cache.
  """
  def decoding(bits, layers, padded) do
    sizes = [hidden_size: 256, intermediate_size: 384, num_attention_heads: 8, vocab_size: 64]
    spec = spec(:llama, [num_blocks: layers, max_positions: 1024] ++ sizes)
    model = Bumblebee.build_model(spec)
    params = params(model, spec.__struct__.input_template(spec))

    {model, params} =
      if bits, do: Rexla.Quantization.quantize(model, params, bits: bits), else: {model, params}

    row = &plain([List.duplicate(0, padded - 3) ++ &1], :u32)
    inputs = %{"input_ids" => row.([5, 17, 3]), "attention_mask" => row.([1, 1, 1])}
    args = [params, Map.put(inputs, "seed", plain([1], :s64))]

    [short, long] =
      for tokens <- [@short, @long] do
        generate = generator(model, spec, max_new_tokens: tokens)
        expected = compiled(generate, args, client: :host)
        counted(fn -> assert_within(compiled(generate, args), expected, 0) end)
      end

    each = &((long[&1] - short[&1]) / (@long - @short))
    used = Map.delete(params.data, "embedder.token_embedding")
    weights = Composite.reduce(used, 0, &(Nx.byte_size(&1) + &2))
    cache = layers * 2 * (3 + @long) * spec.num_key_value_heads * 32 * 4
    %{launches: each.(:loose), read: 32 * each.(:sectors), least: weights + cache}
  end

  defp warm_call(generate, args, hooks, tokens) do
    expected = compiled(generate, args, client: :host, hooks: hooks)
    [^tokens] = Nx.to_list(expected.length)

    # The first call launches kernels one by one, and the second builds graphs.
    for _call <- 1..3, reduce: nil do
      _ -> counted(fn -> assert_within(compiled(generate, args, hooks: hooks), expected, 0) end)
    end
  end

  defp counted(fun) do
    before = counters()
    fun.()
    Map.new(counters(), fn {counter, count} -> {counter, count - before[counter]} end)
  end

  defp inputs(:whisper), do: %{"input_features" => random({1, 20, 6}, :features)}

  defp inputs(_text_model),
    do: %{"input_ids" => plain([[5, 17, 3]], :u32), "attention_mask" => plain([[1, 1, 1]], :u32)}

  defp counters do
    Rexla.Client.synchronize(Rexla.Client.fetch!())
    text = "REXLA_SIM_CONTROL" |> System.fetch_env!() |> Path.join("counters") |> File.read!()
    lines = for line <- String.split(text, "\n", trim: true), do: String.split(line)

    Map.new(@counters, fn {counter, prefix} ->
      counts = for [name, count] <- lines, String.starts_with?(name, prefix), do: count
      {counter, counts |> Enum.map(&String.to_integer/1) |> Enum.sum()}
    end)
  end
end
