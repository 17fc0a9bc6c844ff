Code.require_file("support.exs", __DIR__)

defmodule Rexla.Models.DecodingTest do
  # What generation costs in memory. Not async, as it reads the client's statistics.
  use ExUnit.Case

  import Rexla.Models
  alias Nx.Defn.Composite

  @compile {:no_warn_undefined, Bumblebee}
  @moduletag :bumblebee

  @width 256
  @wide [
    hidden_size: @width,
    intermediate_size: @width,
    vocab_size: @width,
    num_attention_heads: 8
  ]

  for name <- [:gpt2, :llama], {type, size} <- [f32: 4, bf16: 2] do
    test "#{name} in #{type} never has room for a copy of a weight matrix" do
      # The smallest matrix is Llama's for keys, which has a quarter of the heads.
      for peak <- peaks(unquote(name), unquote(type), 4) do
        assert peak < @width * div(@width, 4) * unquote(size)
      end
    end

    test "#{name} in #{type} never has room for a copy of one layer's keys or values" do
      length = 512
      # Llama's two heads of keys serve eight of queries, and are stored once.
      keys = length * div(@width, %{gpt2: 1, llama: 4}[unquote(name)]) * unquote(size)
      cache = 2 * spec(unquote(name)).num_blocks * keys

      [planned, measured] = peaks(unquote(name), unquote(type), length)
      assert planned >= cache
      # Llama also has tables of sines and cosines, with a head's width for each position.
      tables = %{gpt2: 0, llama: 2 * length * div(@width, 8) * 4}[unquote(name)]
      assert max(planned, measured) < cache + tables + keys
    end
  end

  strategies = [
    greedy: %{type: :greedy_search},
    sampled: %{type: :multinomial_sampling, top_k: 20, top_p: 0.9}
  ]

  for name <- [:gpt2, :llama, :whisper], {kind, strategy} <- strategies do
    test "a #{kind} step of #{name} writes nothing as large as a weight matrix or a cache" do
      spec = spec(unquote(name), hidden_size: @width)
      model = Bumblebee.build_model(spec)
      params = templates(model, spec.__struct__.input_template(spec))
      generate = generator(model, spec, max_length: 32, strategy: unquote(Macro.escape(strategy)))
      plan = Rexla.explain(generate, [params, inputs(unquote(name))])

      # The smallest matrix is the embedding. A cache has 32 rows of the same width.
      writes = for kernel <- plan.kernels, kernel.launches_in_loops > 0, do: kernel.bytes_written
      assert Enum.max(writes) < spec.vocab_size * @width * 4
      # Top-p puts its marks into a fresh copy of a mask, which has a byte for each token.
      assert plan.bytes_copied_in_loops <= %{greedy: 0, sampled: spec.vocab_size}[unquote(kind)]
    end
  end

  defp inputs(:whisper),
    do: %{"input_features" => Nx.template({1, 20, 6}, :f32), "seed" => Nx.template({1}, :s64)}

  defp inputs(_language_model), do: prompt(2)

  # The planned and the measured peak of a prompt of two tokens and two steps, in a cache of `length`.
  defp peaks(name, type, length) do
    spec = spec(name, [max_positions: length] ++ @wide)
    model = Bumblebee.build_model(spec, type: type)

    generate =
      generator(model, spec, max_length: length, eos_token_id: 2, forced_token_ids: [{3, 2}])

    params =
      model
      |> templates(prompt(1))
      |> Composite.traverse(&Nx.broadcast(Nx.tensor(0.01, type: &1.type), &1.shape))

    args = [params, prompt(2)]
    run = fn -> assert Nx.to_list(Rexla.jit_apply(generate, args).length) == [2] end
    run.()
    [Rexla.explain(generate, args).peak_bytes, extra_peak(run)]
  end
end
