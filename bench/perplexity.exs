# What SmolLM2 loses in 8 and 4 bits, beside llama.cpp's Q8_0 and Q4_0 on the same tokens.
# Run it with `scripts/bench perplexity [TEXT_FILE]`. See docs/internals/benchmarks.md.

Code.require_file("support.exs", __DIR__)

defmodule Bench.Perplexity do
  @moduledoc "Each measure gives its weights' bytes, each token's loss, and the mean KL divergence from f32."

  @model "HuggingFaceTB/SmolLM2-135M-Instruct"
  @context 512

  @spec run(Path.t()) :: :ok
  def run(path) do
    {:ok, tokenizer} = Bumblebee.load_tokenizer(Examples.repository(@model))
    ids = Nx.to_flat_list(Bumblebee.apply_tokenizer(tokenizer, File.read!(path))["input_ids"])
    chunks = Enum.chunk_every(ids, @context, @context, :discard)
    if chunks == [], do: raise("#{path} has #{length(ids)} tokens, and #{@context} are needed")

    IO.puts(
      "#{@model}, #{length(chunks)} chunks of #{@context} tokens of #{Path.basename(path)}\n"
    )

    line(["", "MB", "perplexity", "against f32", "KL from f32"])
    report(["Rexla f32", "Rexla 8 bits", "Rexla 4 bits"], rexla(chunks))

    case llama_cpp(chunks) do
      {:ok, measures} -> report(["llama.cpp f32", "llama.cpp Q8_0", "llama.cpp Q4_0"], measures)
      :error -> IO.puts("llama.cpp is missing")
    end
  end

  defp rexla(chunks) do
    {:ok, %{model: model, params: params}} = Bumblebee.load_model(Examples.repository(@model))
    narrow = for bits <- [8, 4], do: Rexla.Quantization.quantize(model, params, bits: bits)
    models = [{model, params} | narrow]
    predictors = Enum.map(models, &predictor/1)
    score = Rexla.jit(&score/3)

    chunks
    |> Enum.map(fn chunk ->
      ids = Nx.tensor(chunk)
      [wide | _] = all = Enum.map(predictors, & &1.(ids))

      for logs <- all,
          {losses, kl} = score.(logs, wide, ids),
          do: {Nx.to_list(losses), Nx.to_number(kl)}
    end)
    |> Enum.zip_with(&Enum.unzip/1)
    |> Enum.zip_with(models, fn {losses, kls}, {_model, params} ->
      %{"bytes" => Examples.bytes(params), "losses" => Enum.concat(losses), "kl" => mean(kls)}
    end)
  end

  # The log-probabilities of each token after the first.
  defp predictor({model, params}) do
    {_init, predict} = Axon.build(model)
    logits = &predict.(&1, %{"input_ids" => Nx.new_axis(&2, 0)}).logits[[0, 0..-2//1]]
    compiled = Rexla.jit(&Axon.Activations.log_softmax(logits.(&1, &2)), precision: :highest)
    &compiled.(params, &1)
  end

  defp score(logs, wide, ids) do
    losses = logs |> Nx.take_along_axis(Nx.new_axis(ids[1..-1//1], 1), axis: 1) |> Nx.negate()
    kl = wide |> Nx.subtract(logs) |> Nx.multiply(Nx.exp(wide)) |> Nx.sum(axes: [1])
    {Nx.flatten(losses), Nx.mean(kl)}
  end

  defp llama_cpp(chunks) do
    python = System.find_executable(System.get_env("REXLA_PYTHON", "python3"))
    path = Path.join(System.tmp_dir!(), "rexla-tokens-#{System.pid()}.json")
    File.write!(path, JSON.encode!(chunks))
    args = ["-B", Path.join(__DIR__, "workers/perplexity.py"), @model, path]
    env = [{"OMP_NUM_THREADS", "#{System.schedulers_online()}"}]
    result = python && System.cmd(python, args, env: env)
    File.rm!(path)

    case result do
      {json, 0} -> {:ok, JSON.decode!(json)}
      _ -> :error
    end
  end

  # The error is that of the mean of each token's difference from f32.
  defp report(names, [%{"losses" => wide} | _] = measures) do
    for {name, %{"bytes" => bytes, "losses" => losses, "kl" => kl}} <- Enum.zip(names, measures) do
      differences = Enum.zip_with(losses, wide, &-/2)
      loss = mean(differences)
      error = :math.sqrt(mean(Enum.map(differences, &((&1 - loss) ** 2))) / length(wide))
      change = "#{decimal(100 * (:math.exp(loss) - 1), 2)} ± #{decimal(100 * error, 2)}%"

      line([
        name,
        "#{round(bytes / 1.0e6)}",
        decimal(:math.exp(mean(losses)), 3),
        change,
        decimal(kl, 5)
      ])
    end

    :ok
  end

  defp mean(numbers), do: Enum.sum(numbers) / length(numbers)
  defp decimal(number, places), do: :erlang.float_to_binary(number / 1, decimals: places)
  defp line(cells), do: :io.format("~-16ts~6ts~12ts~17ts~13ts~n", cells)
end

Nx.global_default_backend(Rexla.Backend)

case System.argv() do
  [] -> Bench.Perplexity.run(Path.join(__DIR__, "texts/alice.txt"))
  [path] -> Bench.Perplexity.run(path)
  _ -> raise "usage: scripts/bench perplexity [TEXT_FILE]"
end
