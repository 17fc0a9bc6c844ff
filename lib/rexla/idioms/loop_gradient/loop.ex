defmodule Rexla.Idioms.LoopGradient.Loop do
  @moduledoc false
  # The closed part of a `while` with its state as a flat list, and ways to write new loops.
  #
  # Parameters are known by their ids here, so a loop may be made of parameters from several places.
  # They get their positions when the loop is written.

  alias Nx.Defn.{Composite, Expr}
  alias Nx.Tensor, as: T
  alias Rexla.{Idioms, Tree}

  @enforce_keys [:parameters, :condition, :body]
  defstruct @enforce_keys

  @typep tensor :: Rexla.Value.tensor()
  @type t :: %__MODULE__{parameters: [tensor()], condition: tensor(), body: [tensor()]}

  @spec new(tensor()) :: t()
  def new(%T{data: %Expr{op: :while, args: [_initial, parameters, condition, body]}}) do
    %__MODULE__{
      parameters: Tree.leaves(parameters),
      condition: condition,
      body: Tree.leaves(body)
    }
  end

  @spec initial(tensor()) :: [tensor()]
  def initial(%T{data: %Expr{op: :while, args: [initial | _]}}), do: Tree.leaves(initial)

  @doc "What tells a loop from all others, and survives a rewrite of its body."
  @spec id(t()) :: term()
  def id(loop), do: Enum.map(loop.parameters, & &1.data.id)

  @doc "Whether `longer` carries the state of `loop` and more."
  @spec prefix?(t(), t()) :: boolean()
  def prefix?(loop, longer),
    do: id(loop) != id(longer) and List.starts_with?(id(longer), id(loop))

  @spec halves([element]) :: {[element], [element]} when element: term()
  def halves(list), do: Enum.split(list, div(length(list), 2))

  @doc "Rewrites the condition and the body together."
  @spec update(t(), ([tensor()] -> [tensor()])) :: t()
  def update(loop, fun) do
    [condition | body] = fun.([loop.condition | loop.body])
    %{loop | condition: condition, body: body}
  end

  @doc "A parameter of no scope, with the shape of `like`."
  @spec placeholder(tensor(), Nx.Type.t()) :: tensor()
  def placeholder(like, type),
    do: Expr.parameter(nil, type, Tree.bare(like).shape, System.unique_integer([:positive]))

  @spec zeros(tuple(), Nx.Type.t()) :: tensor()
  def zeros(shape, type), do: Nx.broadcast(Nx.tensor(0, type: type), shape)

  @spec zero?(tensor()) :: boolean()
  def zero?(%T{data: %Expr{op: op, args: args}}), do: op == :constant and hd(args) == 0

  @doc "Binds parameters to values, for `Tree.substitute/2`."
  @spec bind([tensor()], [tensor()]) :: %{term() => tensor()}
  def bind(parameters, values), do: Map.new(Enum.zip_with(parameters, values, &{&1.data.id, &2}))

  @doc "The state that the loop ends with."
  @spec run(t(), [tensor()]) :: [tensor()]
  def run(loop, initial), do: loop |> counted_run(initial) |> elem(1) |> Tuple.to_list()

  @doc "The number of iterations, found by running the loop."
  @spec count(t(), [tensor()]) :: tensor()
  def count(loop, initial), do: loop |> counted_run(initial) |> elem(0)

  @doc "Writes a `while`. `state` is any container, and holds all that the two functions use."
  @spec while(state, (state -> tensor()), (state -> state)) :: state when state: term()
  def while(state, test, step) do
    initial = state |> Tree.leaves() |> Enum.map(&Tree.bare/1)
    parameters = Enum.with_index(initial, &Expr.parameter(&1, nil, &2))
    inside = fill(state, parameters)
    body = inside |> step.() |> Tree.leaves() |> Enum.map(&Tree.bare/1)
    [initial, parameters, body] = Enum.map([initial, parameters, body], &List.to_tuple/1)
    fill(state, Tree.leaves(Expr.while(initial, nil, parameters, test.(inside), body)))
  end

  @doc "Writes a loop of `count` iterations. `step` is given the index, the count and the state."
  @spec times(tensor(), state, (tensor(), tensor(), state -> state)) :: state when state: term()
  def times(count, state, step) do
    # Between constants the executor counts by itself, and never waits for a GPU.
    known = fn carried -> if count.data.op == :constant, do: count, else: carried end

    {index(0), count, state}
    |> while(fn {i, n, _} -> Nx.less(i, known.(n)) end, fn {i, n, state} ->
      {Nx.add(i, 1), n, step.(i, known.(n), state)}
    end)
    |> elem(2)
  end

  @spec index(integer()) :: tensor()
  def index(integer), do: Nx.tensor(integer, type: :s64)

  defp counted_run(loop, initial) do
    loop = update(loop, &Idioms.rewrite/1)
    at = &Tree.substitute(&1, bind(loop.parameters, Tuple.to_list(&2)))

    while(
      {index(0), List.to_tuple(initial)},
      fn {_, state} -> hd(at.([loop.condition], state)) end,
      fn {count, state} -> {Nx.add(count, 1), List.to_tuple(at.(loop.body, state))} end
    )
  end

  defp fill(container, leaves) do
    {filled, []} = Composite.traverse(container, leaves, fn _, [leaf | rest] -> {leaf, rest} end)
    filled
  end
end
