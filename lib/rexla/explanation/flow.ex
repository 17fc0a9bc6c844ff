defmodule Rexla.Explanation.Flow do
  @moduledoc false
  # Reads a plan, whose steps only name slots, as a tree of steps that name each other: who made
  # each value that a step reads. Ids count up in the order of the text, and a step reads only from
  # lower ids, because the state that a loop changes is said to come from the loop itself.

  @type spec :: Rexla.Executable.spec()
  @type id :: non_neg_integer()

  @typedoc "A value has several makers after a branch. A constant has no type."
  @type value :: {[id() | :constant], spec() | nil}

  @type kind ::
          :input
          | :output
          | :while
          | :cond
          | :host_call
          | {:collective, name :: String.t(), bytes :: non_neg_integer()}
          | {:kernel | :update, position :: non_neg_integer()}
          | {:repeat | :copies, count :: non_neg_integer()}

  @type step :: %{
          id: id() | nil,
          kind: kind(),
          reads: [value()],
          results: [spec()],
          layers: [String.t()],
          blocks: [[step()]]
        }

  @typedoc "The last block is the entry. `:layers` are by the last slot that a launch writes."
  @type plan :: %{
          blocks: [[tuple()]],
          inputs: [{non_neg_integer(), spec()}],
          outputs: [{non_neg_integer(), spec()}],
          results: [{non_neg_integer(), spec()}],
          layers: %{non_neg_integer() => [String.t()]}
        }

  @doc "A step for each input, then those of the entry, then one that reads the outputs."
  @spec steps(plan()) :: [step()]
  def steps(plan) do
    state = %{
      blocks: List.to_tuple(plan.blocks),
      types: Map.new(plan.results),
      layers: plan.layers,
      slots: %{},
      id: 0
    }

    {inputs, state} = Enum.map_reduce(plan.inputs, state, &new(:input, [], [&1], &2))
    {steps, state} = block(length(plan.blocks) - 1, state)
    {slots, results} = Enum.unzip(plan.outputs)
    {output, _} = new(:output, slots, [], state)
    inputs ++ steps ++ [%{output | results: results}]
  end

  @doc "The steps and all those inside them, in the order of their ids."
  @spec flatten([step()]) :: [step()]
  def flatten(steps), do: Enum.flat_map(steps, &[&1 | flatten(Enum.concat(&1.blocks))])

  defp block(at, state), do: Enum.flat_map_reduce(elem(state.blocks, at), state, &step/2)

  defp step({:allocate, _slot}, state), do: {[], state}
  defp step({:share, from, to}, state), do: {[], put_in(state.slots[to], state.slots[from])}

  defp step({:constant, slot, _bytes}, state),
    do: {[], put_in(state.slots[slot], {[:constant], nil})}

  # What the host computes is no step of its own: it comes from wherever its operands did.
  defp step({:compute, operands, to}, state) do
    makers = operands |> Enum.flat_map(&elem(state.slots[&1], 0)) |> Enum.uniq()
    {[], put_in(state.slots[to], {if(makers == [], do: [:constant], else: makers), nil})}
  end

  # A slot that is written while it holds a value is updated, so the step needs that value too.
  defp step({:launch, position, read, written}, state) do
    updated = Enum.filter(written, &is_map_key(state.slots, &1))
    kind = if updated == [], do: :kernel, else: :update
    results = for slot <- written, do: {slot, Map.fetch!(state.types, slot)}
    {step, state} = new({kind, position}, updated ++ read, results, state)
    {[%{step | layers: Map.get(state.layers, List.last(written), [])}], state}
  end

  defp step({:host_call, _id, args, results}, state), do: call(:host_call, args, results, state)

  defp step({:collective, transfer, args, results}, state),
    do: call({:collective, transfer.collective, transfer.bytes}, args, results, state)

  defp step({:repeat, iterations, body}, state), do: loop({:repeat, iterations}, [body], state)
  defp step({:while, test, _flag, body}, state), do: loop(:while, [test, body], state)

  defp step({:cond, flag, yes, no}, state) do
    {step, state} = new(:cond, [flag], [], state)
    {yes_steps, after_yes} = block(yes, state)
    {no_steps, state} = block(no, after_yes)

    joined =
      for slot <- shared_to(yes, state), slot in shared_to(no, state), into: state.slots do
        {{left, left_spec}, {right, right_spec}} = {after_yes.slots[slot], state.slots[slot]}
        {slot, {Enum.uniq(left ++ right), left_spec || right_spec}}
      end

    {[%{step | blocks: [yes_steps, no_steps]}], %{state | slots: joined}}
  end

  defp call(kind, args, results, state) do
    {step, state} = new(kind, Enum.map(args, &elem(&1, 0)), results, state)
    {[step], state}
  end

  defp loop(kind, blocks, state) do
    changed =
      blocks |> List.last() |> shared_to(state) |> Enum.filter(&is_map_key(state.slots, &1))

    carried = for slot <- changed, do: {slot, elem(state.slots[slot], 1)}
    {step, state} = new(kind, changed, carried, state)
    {blocks, state} = Enum.map_reduce(blocks, state, &block/2)
    {[%{step | results: [], blocks: blocks}], state}
  end

  defp shared_to(at, state),
    do: for({kind, _, to} when kind in [:share, :compute] <- elem(state.blocks, at), do: to)

  defp new(kind, read, results, %{id: id, slots: slots} = state) do
    reads = Enum.map(read, &Map.fetch!(slots, &1))

    step = %{
      id: id,
      kind: kind,
      reads: reads,
      results: Enum.map(results, &elem(&1, 1)),
      layers: [],
      blocks: []
    }

    slots = Enum.into(results, slots, fn {slot, spec} -> {slot, {[id], spec}} end)
    {step, %{state | id: id + 1, slots: slots}}
  end
end
