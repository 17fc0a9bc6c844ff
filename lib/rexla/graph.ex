defmodule Rexla.Graph do
  @moduledoc false
  # The flat statement list of one graph. Rust merges equal statements, so none are merged here.
  # Statements that are added while it has an `:origin` carry that number, which names their layer.

  alias Rexla.{Executable, Value}

  defstruct statements: [], count: 0, origin: nil

  @type t :: %__MODULE__{
          statements: [Executable.statement()],
          count: non_neg_integer(),
          origin: non_neg_integer() | nil
        }

  @doc "Adds whatever part of `value` is not in the graph yet, and returns it with its `id`."
  @spec add(Value.t(), t()) :: {Value.t(), t()}
  def add(%Value{id: nil} = value, graph) do
    spec = value.type && Value.spec(value)
    {id, graph} = push(graph, value.op, value.args, value.attributes, spec)
    {%{value | id: id, args: []}, graph}
  end

  def add(%Value{} = value, graph), do: {value, graph}

  @spec parameter(Value.spec(), t()) :: {Value.t(), t()}
  def parameter(spec, graph), do: add(Value.new(:parameter, [], spec), graph)

  @doc "Adds a `while`, `cond`, `host_call` or `custom_call`, and returns its results."
  @spec control(t(), atom(), [Value.t()], keyword(), [Value.spec()]) :: {[Value.t()], t()}
  def control(graph, op, args, attributes, specs) do
    {id, graph} = push(graph, op, args, attributes, nil)

    %Value{id: id} |> Value.results(specs) |> Enum.map_reduce(graph, &add/2)
  end

  @spec finish(t(), [Value.t()]) :: Executable.graph()
  def finish(graph, outputs) do
    {ids, graph} = ids(graph, outputs)
    {Enum.reverse(graph.statements), ids}
  end

  defp push(graph, op, args, attributes, spec) do
    {ids, %{statements: statements, count: id}} = ids(graph, args)
    attributes = if graph.origin, do: [{:origin, graph.origin} | attributes], else: attributes
    {id, %{graph | statements: [{op, ids, attributes, spec} | statements], count: id + 1}}
  end

  defp ids(graph, values) do
    {values, graph} = Enum.map_reduce(values, graph, &add/2)
    {Enum.map(values, & &1.id), graph}
  end
end
