defmodule Rexla.Explanation.Folding do
  @moduledoc false
  # Shortens a flow for reading. Identical layers share their kernels, so a deep model is one sequence
  # of steps many times over. Such a sequence is kept once, in a step `{:copies, count}`, and whoever
  # read from a later copy reads from its twin in the first.

  alias Rexla.Explanation.Flow

  # A fold costs a row and some thought, so it has to save a few. Guessed.
  @min_saved 4
  @max_period 1024

  @spec fold([Flow.step()]) :: [Flow.step()]
  def fold(steps) do
    {steps, twins} = fold(steps, %{})
    redirect(steps, twins)
  end

  defp fold(steps, twins), do: fold(steps, Enum.map(steps, &key/1), [], twins)

  defp fold([], [], done, twins), do: {Enum.reverse(done), twins}

  defp fold([step | rest] = steps, keys, done, twins) do
    case best_period(keys) do
      {saved, length} when saved >= @min_saved ->
        {copies, rest} = Enum.split(steps, saved + length)
        [first | later] = Enum.chunk_every(copies, length)
        twins = for copy <- later, pair <- Enum.zip(ids(copy), ids(first)), into: twins, do: pair
        {first, twins} = fold(first, twins)
        kind = {:copies, length(later) + 1}
        step = %{id: nil, kind: kind, reads: [], results: [], layers: [], blocks: [first]}
        fold(rest, Enum.drop(keys, saved + length), [step | done], twins)

      _ ->
        {blocks, twins} = Enum.map_reduce(step.blocks, twins, &fold/2)
        fold(rest, tl(keys), [%{step | blocks: blocks} | done], twins)
    end
  end

  # Inputs are all different, whatever their types.
  defp key(%{kind: :input, id: id}), do: id
  defp key(step), do: {step.kind, step.results, for(b <- step.blocks, do: Enum.map(b, &key/1))}

  # The steps that are saved by folding the best sequence that starts here, and its length.
  defp best_period(keys), do: best_period(keys, tl(keys), 1, {0, 1})

  defp best_period(_keys, later, length, best) when later == [] or length > @max_period,
    do: best

  defp best_period(keys, later, length, {most, _} = best) do
    saved = div(matching(keys, later, 0), length) * length
    best_period(keys, tl(later), length + 1, if(saved > most, do: {saved, length}, else: best))
  end

  defp matching([key | left], [key | right], count), do: matching(left, right, count + 1)
  defp matching(_left, _right, count), do: count

  defp ids(steps), do: for(step <- Flow.flatten(steps), do: step.id)

  defp redirect(steps, twins) do
    for step <- steps do
      reads = for {makers, spec} <- step.reads, do: {Enum.map(makers, &twin(&1, twins)), spec}
      %{step | reads: reads, blocks: Enum.map(step.blocks, &redirect(&1, twins))}
    end
  end

  defp twin(id, twins) when is_map_key(twins, id), do: twin(twins[id], twins)
  defp twin(id, _twins), do: id
end
