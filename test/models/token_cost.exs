Code.require_file("support.exs", __DIR__)

defmodule Rexla.Models.TokenCost do
  @moduledoc false
  # What one more generated token asks of the driver, by the simulator's counters. It needs a VM of
  # its own, with `REXLA_SIM_CONTROL` set.

  import Rexla.Case, only: [plain: 2]
  import Rexla.Models

  @compile {:no_warn_undefined, Bumblebee}

  @counters [
    reads: "calls.cuMemcpyDtoH",
    graphs: "graph_launches",
    loose: "launches",
    updates: "calls.cuGraphExecKernelNodeSetParams"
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

  defp warm_call(generate, args, hooks, tokens) do
    expected = compiled(generate, args, client: :host, hooks: hooks)
    [^tokens] = Nx.to_list(expected.length)

    # The first call launches kernels one by one, and the second builds graphs.
    for _call <- 1..3, reduce: nil do
      _ ->
        before = counters()
        assert_within(compiled(generate, args, hooks: hooks), expected, 0)
        Map.new(counters(), fn {counter, count} -> {counter, count - before[counter]} end)
    end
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
