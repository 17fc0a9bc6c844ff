defmodule Rexla.Idioms.LoopGradient.Sweep do
  @moduledoc false
  # Writes the loops that apply an iteration's pullback from the last iteration to the first.
  #
  # A forward sweep records on a tape what the pullback reads of the state, and a backward sweep reads
  # it back. State that never changes is not recorded, and of a buffer that is updated by slices only
  # the overwritten parts are. Shapes are static, so a loop that is too long for one tape, or whose
  # length is not known, is cut into segments that start from `Checkpoints`. Where one tape
  # has room to spare, it also holds `Residuals`, and a second one the factors of the `Weights`' gradient.

  alias Rexla.Idioms
  alias Rexla.Idioms.LoopGradient.{Checkpoints, Dataflow, Iterations, Loop, Residuals, Sharing}
  alias Rexla.Idioms.LoopGradient.{Slices, Tape, Undo, Weights}
  alias Rexla.Tree

  @typep tensor :: Rexla.Value.tensor()

  @typedoc "The bytes that a loop may store if its length is known, and if it is not."
  @type limits :: %{known: pos_integer(), unknown: pos_integer()}

  # A tape is filled with zeros however few of its rows are used, which a short loop must not feel.
  # Guessed.
  @max_unknown_rows 1024
  @min_slots 16

  @spec limits() :: limits()
  def limits, do: %{known: 256 * 1024 * 1024, unknown: 4 * 1024 * 1024}

  @doc """
  The cotangents of `initial`. `step` gives those of the loop's parameters from `seeds`, which stand
  for those of its body.
  """
  @spec reverse(Loop.t(), [tensor()], [tensor()], [tensor()], [tensor()], limits()) :: [tensor()]
  def reverse(loop, seeds, step, initial, cotangents, limits) do
    plan = plan(loop, seeds, step)
    [state, cotangents] = Enum.map([initial, cotangents], &List.to_tuple/1)
    known = Iterations.known(loop, initial)

    cond do
      known == 0 ->
        cotangents

      known && fits?(plan, known, limits) ->
        faster = with_more_recorded(plan)
        whole(if(fits?(faster, known, limits), do: faster, else: plan), state, known, cotangents)

      known ->
        {rows, slots} = capacities(plan, div(limits.known, 2), known)

        segments(
          plan,
          state,
          Loop.index(known),
          {rows, min(slots, div(known, rows) + 1)},
          cotangents
        )

      true ->
        capacities = capacities(plan, limits.unknown, @max_unknown_rows)
        segments(plan, state, Loop.count(loop, initial), capacities, cotangents)
    end
    |> Tuple.to_list()
  end

  defp plan(loop, seeds, step) do
    {body, step} =
      (loop.body ++ step) |> Idioms.rewrite() |> Slices.accumulate_in_place() |> Loop.halves()

    loop = %{loop | body: body}
    invariants = Dataflow.invariants(loop)
    origin = Dataflow.origins(body)
    {read, _} = Dataflow.reads(loop, step)

    # For each part of the state that the pullback reads: `nil` if it is recorded whole, and otherwise
    # its updates, each with the record that undoes it.
    recorded =
      for at <- read -- invariants do
        updates = Undo.updates(Enum.at(body, at), Enum.at(loop.parameters, at), origin)
        {at, updates && Enum.map(updates, &{&1, Undo.record(&1)})}
      end

    row =
      Enum.flat_map(recorded, fn
        {at, nil} -> [Enum.at(loop.parameters, at)]
        {_, updates} -> Enum.flat_map(updates, &elem(&1, 1))
      end)

    {_, carried} = Dataflow.reads(loop, row ++ step)

    %{
      loop: loop,
      seeds: seeds,
      step: step,
      invariants: invariants,
      recorded: recorded,
      row: row,
      residuals: [],
      deferred: [],
      saved: carried -- invariants
    }
  end

  defp with_more_recorded(plan) do
    residuals = Residuals.choose(plan.loop.body, plan.step)
    {step, deferred} = Weights.defer(plan.step, plan.seeds)
    %{plan | step: step, row: plan.row ++ residuals, residuals: residuals, deferred: deferred}
  end

  defp fits?(plan, count, limits),
    do: count * Tape.bytes(plan.row ++ Weights.operands(plan.deferred)) <= limits.known

  defp whole(plan, initial, count, cotangents) do
    {state, tape} = forward(plan, initial, Loop.index(count), Tape.new(plan.row, count))
    tape = Sharing.offer(tape, plan.loop)
    factors = Tape.new(Weights.operands(plan.deferred), count)

    {_, factors, cotangents} =
      backward(plan, state, Loop.index(count), {tape, factors, cotangents})

    Weights.add(cotangents, plan.deferred, factors)
  end

  # The rows of the tape and the slots for checkpoints. A tape holds as much as a checkpoint at least,
  # so that saving one never costs more than the segment that starts from it.
  defp capacities(plan, bytes, most) do
    row = Tape.bytes(plan.row)
    state = Tape.bytes(pick(List.to_tuple(plan.loop.parameters), plan.saved))
    rows = Enum.max([min(div(bytes, row), most), div(state, row), 1])
    {rows, max(min(div(bytes, state), most), @min_slots)}
  end

  defp segments(plan, state, count, {rows, slots}, cotangents) do
    advance = fn saved, segments, {state, _, _} ->
      segments
      |> Nx.multiply(rows)
      |> Loop.times(put(state, plan.saved, saved), fn _, _, state ->
        elem(iterate(plan, state, []), 0)
      end)
      |> pick(plan.saved)
    end

    visit = fn saved, index, {state, count, acc} ->
      length = count |> Nx.subtract(Nx.multiply(index, rows)) |> Nx.min(rows)
      {state, count, segment(plan, put(state, plan.saved, saved), length, acc)}
    end

    segments = count |> Nx.add(rows - 1) |> Nx.quotient(rows)
    acc = {state, count, {Tape.new(plan.row, rows), cotangents}}

    {_, _, {_, cotangents}} =
      Checkpoints.reverse(pick(state, plan.saved), segments, slots, acc, advance, visit)

    cotangents
  end

  # Returns the tape too, for the next segment to write over.
  defp segment(plan, state, count, {tape, cotangents}) do
    {state, tape} = forward(plan, state, count, tape)
    plan |> backward(state, count, {tape, {}, cotangents}) |> Tuple.delete_at(1)
  end

  defp forward(plan, state, count, tape) do
    Loop.times(count, {state, tape}, fn index, _, {state, tape} ->
      {state, row} = iterate(plan, state, plan.row)
      {state, Tape.write(tape, index, row)}
    end)
  end

  defp backward(plan, state, count, carried) do
    count
    |> Loop.times({state, carried}, fn done, count, {state, {tape, factors, cotangents}} ->
      row = Tape.read(tape, count |> Nx.subtract(1) |> Nx.subtract(done))
      {state, values} = rewind(plan, state, row)
      values = Map.merge(values, Loop.bind(plan.seeds, Tuple.to_list(cotangents)))

      {cotangents, operands} =
        (plan.step ++ Weights.operands(plan.deferred))
        |> Tree.substitute(values)
        |> Enum.split(tuple_size(cotangents))

      {state, {tape, Tape.write(factors, done, operands), List.to_tuple(cotangents)}}
    end)
    |> elem(1)
  end

  # The next state, and `roots` in this one.
  defp iterate(%{loop: loop} = plan, state, roots) do
    values = Tree.substitute(loop.body ++ roots, Loop.bind(loop.parameters, Tuple.to_list(state)))
    {next, roots} = Enum.split(values, tuple_size(state))
    {put(List.to_tuple(next), plan.invariants, pick(state, plan.invariants)), roots}
  end

  # Takes the buffers back by an iteration. Also returns the values that the pullback needs: those of
  # the parameters, of the residuals, and of each buffer after each of its updates.
  defp rewind(%{loop: loop} = plan, state, row) do
    {state, values, residuals} =
      Enum.reduce(plan.recorded, {state, %{}, row}, fn
        {at, nil}, {state, values, [value | row]} ->
          {state, Map.put(values, Enum.at(loop.parameters, at).data.id, value), row}

        {at, updates}, {state, values, row} ->
          {buffer, values, row} = Enum.reduce(updates, {elem(state, at), values, row}, &undo/2)
          {put_elem(state, at, buffer), values, row}
      end)

    values = Map.merge(values, Loop.bind(plan.residuals, residuals))
    {state, Map.merge(Loop.bind(loop.parameters, Tuple.to_list(state)), values)}
  end

  defp undo({update, record}, {buffer, values, row}) do
    {record, row} = Enum.split(row, length(record))
    {Undo.revert(update, buffer, record), Map.put(values, update.data.id, buffer), row}
  end

  defp pick(state, positions), do: Enum.map(positions, &elem(state, &1))

  defp put(state, positions, values),
    do: Enum.zip_reduce(positions, values, state, &put_elem(&3, &1, &2))
end
