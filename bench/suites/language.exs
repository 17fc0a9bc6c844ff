defmodule Bench.Language do
  @moduledoc "The rows and targets of `models` that set a language model beside llama.cpp."

  import Bench.Target
  alias Bench.Row

  @model "HuggingFaceTB/SmolLM2-135M-Instruct"

  # llama.cpp keeps its cache in f16, and rounds activations to the width of the weights. So logits
  # agree only to these multiples of bf16's bound.
  @widths [{"f32", "f32", 1}, {"bf16", "bf16", 8}, {"8 bits", "8", 8}, {"4 bits", "4", 24}]

  @spec rows(Bench.Options.t()) :: [Row.t()]
  def rows(%{tiny: tiny?}) do
    size = &if(tiny?, do: &2, else: &1)

    beside =
      for {what, prompt, new, work} <- [
            {"decoding 128", 1, size.(128, 2), 128},
            {"prompt of 512", size.(512, 5), 1, 512}
          ],
          {label, weights, stages} <- @widths do
        fields = [group: :llama_cpp, sides: [:rexla, :llama_cpp], type: :bf16, stages: stages]
        options = %{weights: weights, tokens: new, padding: 0}
        row("#{label}, #{what}", prompt, options, [work: {:tokens, work}] ++ fields)
      end

    padded =
      for {what, padding} <- [{"not padded", 0}, {"padded to 2,048", size.(2048 - 32, 4)}],
          {count, new} <- [{1, 1}, {257, size.(257, 2)}] do
        group = if padding > 0 and count > 1, do: :padded, else: :padding
        options = %{weights: "f32", tokens: new, padding: padding}

        row("f32, padding: 32 #{what}, + #{count}", size.(32, 3), options,
          group: group,
          sides: [:rexla]
        )
      end

    beside ++ padded
  end

  @spec targets() :: [Bench.Target.t()]
  def targets do
    each = [each: fn result, _ -> speedup(result, [:llama_cpp]) end]
    mean = [combine: &geometric_mean/1] ++ each

    [
      new(
        "decoding and prompts, against llama.cpp: geometric mean",
        :llama_cpp,
        {:at_least, 1.15},
        "x",
        mean
      ),
      new(
        "decoding and prompts, against llama.cpp: the worst row",
        :llama_cpp,
        {:at_least, 0.95},
        "x",
        each
      ),
      new("decoding after padding to 2,048, against none", :padded, {:at_least, 0.85}, "x",
        each: &padded/2
      )
    ]
  end

  defp row(name, length, options, fields) do
    prompt = [Row.integers([1, length], 1000..29_999)]
    fields = [mode: :model, options: Map.put(options, :model, @model)] ++ fields
    Row.new("SmolLM2 #{name}", :complete, prompt, fields)
  end

  defp padded(%{row: %{options: long}}, results),
    do: ratio(decoding(%{long | padding: 0}, results), decoding(long, results))

  # The time after the first token, which the prompt gives.
  defp decoding(options, results) do
    [all, first] =
      for options <- [options, %{options | tokens: 1}] do
        results
        |> Enum.find(&match?(%{row: %{options: ^options}, faults: []}, &1))
        |> seconds(:rexla)
      end

    all && first && all - first
  end
end
