defmodule Rexla.Idioms.LoopGradient.Checkpoints do
  @moduledoc false
  # Visits the states of a loop from the last to the first with a stack of fixed size, however many
  # there are: binomial checkpointing, as in Griewank and Walther's "revolve".
  #
  # With f free slots, (f + t choose t) states can be visited while no step is taken more than t times.
  # So each step is taken once as long as all states fit, and 16 slots serve 4,845 states with four
  # passes.

  alias Rexla.Idioms.LoopGradient.{Loop, Tape}

  @typep tensor :: Rexla.Value.tensor()

  # Guessed.
  @max_passes 32

  @doc """
  Folds `visit` over states `count - 1` down to 0, of which `first` is state 0. `visit` is given a
  state, its index and the accumulator, and `advance` a state, a number of steps and the accumulator.
  """
  @spec reverse(
          [tensor()],
          tensor(),
          pos_integer(),
          acc,
          ([tensor()], tensor(), acc -> [tensor()]),
          ([tensor()], tensor(), acc -> acc)
        ) :: acc
        when acc: term()
  def reverse(first, count, slots, acc, advance, visit) do
    # A slot holds a state's index and the state.
    row = [Loop.index(0) | first]
    stack = row |> Tape.new(slots + 1) |> Tape.write(Loop.index(0), row)

    {stack, Loop.index(0), Nx.subtract(count, 1), acc}
    |> Loop.while(&Nx.greater_equal(elem(&1, 2), 0), fn carried ->
      {stack, top, wanted, acc} = climb(carried, slots, advance)
      acc = visit.(tl(Tape.read(stack, top)), wanted, acc)
      {stack, Nx.subtract(top, 1), Nx.subtract(wanted, 1), acc}
    end)
    |> elem(3)
  end

  # Pushes states until the wanted one is on top.
  defp climb(carried, slots, advance) do
    Loop.while(
      carried,
      fn {stack, top, wanted, _} -> Nx.less(hd(Tape.read(stack, top)), wanted) end,
      fn {stack, top, wanted, acc} ->
        [index | state] = Tape.read(stack, top)
        steps = stride(Nx.subtract(wanted, index), Nx.subtract(slots, top))
        top = Nx.add(top, 1)
        row = [Nx.add(index, steps) | advance.(state, steps, acc)]
        {Tape.write(stack, top, row), top, wanted, acc}
      end
    )
  end

  # How far ahead the next checkpoint goes. The last free slot is kept for the wanted state itself.
  defp stride(distance, free) do
    states = Nx.add(distance, 1)
    t = Nx.add(Nx.iota({@max_passes}, type: :f64), 1)
    binomials = free |> Nx.add(t) |> Nx.divide(t) |> Nx.cumulative_product()

    passes =
      binomials |> Nx.round() |> Nx.less(states) |> Nx.sum() |> Nx.as_type(:s64) |> Nx.add(1)

    # What lies beyond it must fit the slots that are then left.
    beyond = states |> Nx.multiply(free) |> Nx.quotient(Nx.add(free, passes)) |> Nx.max(1)
    Nx.select(Nx.equal(free, 1), distance, Nx.subtract(states, beyond))
  end
end
