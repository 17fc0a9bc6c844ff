defmodule Rexla.Fuzz.Check do
  @moduledoc false
  # Runs a program eagerly and jitted, and makes a failing one small.
  #
  # Each step is judged on the operands that Rexla itself gave it, so rounding errors never add up.
  # A value that the jitted program does not return has certain bits, and is computed again eagerly.
  # `while` and `cond` must equal their bodies' steps run under Elixir's own control flow.

  alias Rexla.Fuzz.{Numbers, Oracle, Program}

  @type oracle :: (atom(), [term()], Rexla.Value.tensor() -> [Oracle.expectation()])

  @doc "Returns the ops that had an expectation to meet, or the report of a fault."
  @spec run(Program.t(), oracle()) :: {:ok, [atom()]} | {:error, String.t()}
  def run(steps, oracle \\ &Oracle.expect/3) do
    with {:error, fault} <- attempt(steps, oracle) do
      {steps, fault} = shrink(steps, fault, oracle)
      {:error, "#{Program.format(steps)}\n#{fault.mode}, v#{fault.id} #{fault.message}"}
    end
  end

  defp attempt(steps, oracle) do
    state = %{mode: :eager, oracle: oracle, values: %{}, judged: [], given: %{}}
    eager = walk(steps, state)
    last = List.last(steps)
    given = guard(last, %{eager | mode: :jitted}, fn -> jit(steps, last) end)
    walk(steps, %{state | mode: :jitted, given: given})
    {:ok, eager.judged}
  catch
    {:fault, fault} -> {:error, fault}
  end

  defp jit(steps, last) do
    inputs = Program.inputs(steps)
    shown = [last.id | for(step <- steps, step.shown?, do: step.id)]

    fun = fn parameters ->
      parameters = Map.new(Enum.zip(inputs, Tuple.to_list(parameters)))
      steps |> Program.run(%{}, &parameters[&1]) |> Map.take(shown)
    end

    Rexla.jit_apply(fun, [List.to_tuple(inputs)])
  end

  defp walk(steps, state) do
    Enum.reduce(steps, state, fn step, state ->
      args = Program.resolve(step.args, state.values, &Nx.backend_copy(&1, Rexla.Backend))
      found = state.given[step.id] || guard(step, state, fn -> Program.call(step.op, args) end)
      judge? = state.mode == :eager or is_map_key(state.given, step.id)
      state = if judge?, do: judge(step, args, found, state), else: state
      put_in(state.values[step.id], found)
    end)
  end

  defp judge(step, args, found, state) do
    if Nx.to_template(found) != step.out or not is_struct(found.data, Rexla.Backend),
      do: fault(step, state, "is #{inspect(found)}, not #{inspect(step.out)} on Rexla")

    {expected, state} = expect(step, args, state)

    pairs = Enum.zip(Numbers.elements(found), expected)
    true = length(pairs) == Nx.flat_size(found)

    for {{element, expectation}, at} <- Enum.with_index(pairs),
        not Oracle.meets?(element, expectation) do
      {number, slack} = expectation
      fault(step, state, "has #{inspect(element)} at #{at}, not #{inspect(number)} ± #{slack}")
    end

    if Enum.all?(expected, &(&1 == :any)),
      do: state,
      else: update_in(state.judged, &[step.op | &1])
  end

  defp expect(%{op: :while} = step, [count, a, b, body], state) do
    {result, state} =
      Enum.reduce(1..Nx.to_number(count)//1, {a, state}, fn _, {a, state} ->
        enter(step, body, a, b, state)
      end)

    {Enum.map(Numbers.elements(result), &{&1, 0}), state}
  end

  defp expect(%{op: :cond} = step, [flag, a, b, yes, no], state) do
    {yes, state} = enter(step, yes, a, b, state)
    {no, state} = enter(step, no, a, b, state)
    expect(%{step | op: :select}, [flag, yes, no], state)
  end

  defp expect(step, args, state),
    do: {state.oracle.(step.op, Program.map_operands(args, &plain/1), step.out), state}

  defp enter(step, {:body, steps}, a, b, state) do
    inner = walk(steps, %{state | mode: :eager, values: %{0 => a, 1 => b}, given: %{}})
    {inner.values[List.last(steps).id], %{state | judged: inner.judged}}
  catch
    {:fault, inner} -> fault(step, state, "has a body whose v#{inner.id} #{inner.message}")
  end

  defp guard(step, state, fun) do
    fun.()
  rescue
    error ->
      fault(
        step,
        state,
        "raises " <> Exception.format(:error, error, Enum.take(__STACKTRACE__, 4))
      )
  end

  defp fault(step, state, message),
    do: throw({:fault, %{id: step.id, mode: state.mode, values: state.values, message: message}})

  defp plain(tensor), do: Nx.backend_copy(tensor, Nx.BinaryBackend)

  # Tries to end the program sooner, and to turn a step into an input, for as long as it still fails.
  defp shrink(steps, fault, oracle) do
    shorter = for count <- 1..length(steps), do: Enum.take(steps, count)

    simpler =
      for {%{id: id, op: op}, at} <- Enum.with_index(steps),
          op != :to_tensor and is_map_key(fault.values, id),
          do: List.replace_at(steps, at, Program.input(id, plain(fault.values[id])))

    Enum.find_value(shorter ++ Enum.reverse(simpler), {steps, fault}, fn candidate ->
      candidate = Program.prune(candidate)

      with true <- candidate != steps, {:error, fault} <- attempt(candidate, oracle) do
        shrink(candidate, fault, oracle)
      else
        _ -> nil
      end
    end)
  end
end
