Code.require_file("support.exs", __DIR__)

defmodule Rexla.Models.GenerationTest do
  use ExUnit.Case, async: true

  import Rexla.Case, only: [plain: 2]
  import Rexla.Models
  alias Nx.Defn.Composite

  @compile {:no_warn_undefined, Bumblebee}
  @moduletag :bumblebee

  @steps 4

  for name <- [:gpt2, :llama, :whisper] do
    test "#{name} has the reference's logits and tokens at each greedy step, and streams them" do
      {model, spec, args} = build(unquote(name))
      generate = generator(model, spec, [max_new_tokens: @steps], logits_processors: [&report/2])

      {result, logits, streamed} = watch(&compiled/3, generate, args)
      {expected, expected_logits, _} = watch(&expected/3, generate, args)

      assert length(logits) == @steps
      assert_within(logits, expected_logits, 1.0e-5)
      assert_within(result, expected, 0)
      assert Enum.zip_with(streamed, & &1) == Nx.to_list(expected.token_ids)
    end
  end

  for name <- [:gpt2, :llama] do
    test "#{name} in bf16 stays near its f32 logits at each step" do
      {_model, spec, [params, inputs]} = build(unquote(name))
      params = Composite.traverse(params, &Nx.as_type(&1, :bf16))

      # Rounding may swap two tokens, so both are fed the same ones.
      [narrow, wide] =
        for type <- [:bf16, :f32] do
          model = Bumblebee.build_model(spec, type: type)
          opts = [logits_processors: [&report/2, &dictate/2]]
          generate = generator(model, spec, [max_new_tokens: @steps], opts)
          elem(watch(&compiled/3, generate, [params, inputs]), 1)
        end

      assert Enum.map(narrow, & &1.type) == List.duplicate({:bf, 16}, @steps)
      assert_within(narrow, wide, 2 ** -5)
    end
  end

  for name <- [:gpt2, :llama], side <- [:left, :right] do
    test "#{name} has the same logits after a prompt that is padded on the #{side}" do
      spec = spec(unquote(name), max_positions: 400)
      model = Bumblebee.build_model(spec)
      params = params(model, spec.__struct__.input_template(spec))
      zeros = List.duplicate(0, 200)
      pad = &plain([if(unquote(side == :left), do: zeros ++ &1, else: &1 ++ zeros)], :u32)
      inputs = %{prompt(1) | "input_ids" => pad.([5, 17, 3]), "attention_mask" => pad.([1, 1, 1])}
      opts = [logits_processors: [&report/2]]
      generate = generator(model, spec, [max_new_tokens: @steps], opts)

      # Op by op, nothing is skipped and every head is stored.
      op_by_op = fn fun, args, opts ->
        args = Nx.backend_copy(List.to_tuple(args), Rexla.Backend)
        Nx.Defn.jit_apply(fun, Tuple.to_list(args), [compiler: Nx.Defn.Evaluator] ++ opts)
      end

      {_, logits, _} = watch(&compiled/3, generate, [params, inputs])
      {_, expected, _} = watch(op_by_op, generate, [params, inputs])
      assert length(logits) == @steps
      assert_within(logits, expected, 1.0e-5)
    end
  end

  test "sampling draws the reference's tokens, and others for another seed" do
    {model, spec, [params, inputs]} = build(:gpt2)
    strategy = %{type: :multinomial_sampling, top_k: 12, top_p: 0.9}

    generate =
      generator(model, spec, max_new_tokens: @steps, strategy: strategy, temperature: 1.5)

    result = compiled(generate, [params, inputs])
    assert_within(result, expected(generate, [params, inputs]), 0)

    other = compiled(generate, [params, %{inputs | "seed" => plain([3, 4], :s64)}])
    assert Nx.to_list(other.token_ids) != Nx.to_list(result.token_ids)
  end

  defp build(name) do
    spec = spec(name)
    model = Bumblebee.build_model(spec)
    params = params(model, spec.__struct__.input_template(spec))
    {model, spec, [params, Map.put(inputs(name), "seed", plain([1, 2], :s64))]}
  end

  defp inputs(:whisper), do: %{"input_features" => random({2, 20, 6}, :features)}

  # The second prompt is padded on the left.
  defp inputs(_language_model) do
    %{
      "input_ids" => plain([[5, 17, 3], [0, 9, 22]], :u32),
      "attention_mask" => plain([[1, 1, 1], [0, 1, 1]], :u32)
    }
  end

  defp report(logits, _context) do
    logits |> Nx.devectorize() |> Nx.Defn.Kernel.hook(:logits) |> Nx.vectorize(:batch)
  end

  defp dictate(logits, context) do
    Nx.select(Nx.equal(Nx.iota(Nx.shape(logits)), context.length), 1000, logits)
  end

  # Returns the result, the logits of each step, and the tokens that each step streamed.
  defp watch(run, generate, args) do
    {:ok, log} = Agent.start_link(fn -> [] end)
    note = fn name, value -> Agent.update(log, &(&1 ++ [{name, value}])) end
    hooks = %{logits: &note.(:logits, &1), token: &note.(:token, Nx.to_list(&1.token_id))}
    result = run.(generate, args, hooks: hooks)
    events = Agent.get(log, & &1)
    {result, Keyword.get_values(events, :logits), Keyword.get_values(events, :token)}
  end
end
