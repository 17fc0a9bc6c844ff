defmodule Rexla.Layers do
  @moduledoc false
  # Which Axon layer each node of an expression came from.
  #
  # Axon marks only the output of a layer, and only with its kind, such as `:dense`. So a node belongs
  # to the first layer whose output needs it, and a layer's name is the key under which the function's
  # `Axon.ModelState` has the parameters that it reads. Layers are numbered in topological order.

  alias Nx.Defn.Expr
  alias Nx.Tensor, as: T
  alias Rexla.{Tree, Value}

  defstruct numbers: %{}, layers: {}

  @typedoc "One with no parameters is named by its kind, and `:after` is the nearest that has some."
  @type layer :: %{name: String.t(), after: String.t() | nil}
  @type t :: %__MODULE__{numbers: %{term() => non_neg_integer()}, layers: tuple()}

  @doc "`nodes` has each node before its operands. `arguments` are those that were traced."
  @spec new([Value.tensor()], [term()]) :: t()
  def new(nodes, arguments) do
    case nodes |> Enum.filter(&kind/1) |> Enum.reverse() do
      [] ->
        %__MODULE__{}

      outputs ->
        edges = for node <- nodes, not leaf?(node), do: {node, Tree.operands(node, :all)}
        ends = outputs |> Enum.with_index(&{&1.data.id, &2}) |> Map.new()
        forward = forward(edges, ends)
        inside = for {node, operands} <- edges, n = forward[node.data.id], do: {n, operands}

        %__MODULE__{
          numbers: Map.merge(backward(edges, forward, ends), forward),
          layers: describe(outputs, inside, ends, paths(arguments, edges))
        }
    end
  end

  @spec number(t(), Value.tensor()) :: non_neg_integer() | nil
  def number(%{numbers: numbers}, %T{data: %Expr{id: id}}), do: Map.get(numbers, id)

  @spec of(t(), Value.tensor()) :: layer() | nil
  def of(layers, node), do: if(number = number(layers, node), do: elem(layers.layers, number))

  @doc "The names by number, in one binary so that an executable stays cheap to copy."
  @spec pack(t()) :: binary() | nil
  def pack(%{layers: {}}), do: nil

  def pack(%{layers: layers}),
    do: layers |> Tuple.to_list() |> Enum.map(& &1.name) |> :erlang.term_to_binary()

  @spec unpack(binary() | nil) :: %{non_neg_integer() => String.t()}
  def unpack(nil), do: %{}

  def unpack(packed),
    do: packed |> :erlang.binary_to_term() |> Enum.with_index(&{&2, &1}) |> Map.new()

  defp kind(%T{data: %Expr{op: :metadata, args: [_, %{axon_layer: kind}]}}), do: kind
  defp kind(_node), do: nil

  defp leaf?(node), do: node.data.op in [:parameter, :constant, :tensor]

  defp forward(edges, ends) do
    for {%{data: %{id: user}}, operands} <- edges,
        %{data: %{id: id}} = operand <- operands,
        not leaf?(operand) and not is_map_key(ends, id),
        reduce: ends do
      %{^user => number} = numbers -> Map.update(numbers, id, number, &min(&1, number))
      numbers -> numbers
    end
  end

  # A gradient has no marks. But only a layer's gradient can read what is inside the layer, and the
  # gradient of a GEMM or a convolution is another, with one of the same operands.
  defp backward(edges, forward, ends) do
    factors =
      for {node, operands} <- edges,
          contraction?(node),
          number = forward[node.data.id],
          operand <- operands,
          reduce: %{} do
        factors -> Map.update(factors, source(operand), number, &if(&1 == number, do: number))
      end

    for {%{data: %{id: id}} = node, operands} <- edges,
        not is_map_key(forward, id),
        inner = &if(not is_map_key(ends, &1.data.id), do: forward[&1.data.id]),
        factor = &if(contraction?(node), do: factors[source(&1)]),
        number = Enum.find_value(operands, factor) || Enum.find_value(operands, inner),
        into: %{},
        do: {id, number}
  end

  defp contraction?(node), do: node.data.op in [:dot, :conv]

  defp source(%T{data: %Expr{op: op, args: [a | _]}})
       when op in [:reshape, :transpose, :reverse, :as_type],
       do: source(a)

  defp source(node), do: node.data.id

  defp describe(outputs, inside, ends, paths) do
    read = for {number, operands} <- inside, operand <- operands, do: {number, operand.data.id}
    owners = group(for {number, id} <- read, path = paths[id], do: {number, path})
    inputs = group(for {number, id} <- read, from = ends[id], from < number, do: {number, from})

    # `named` has, for each layer, the nearest at or before it that has a name.
    {layers, _named} =
      outputs
      |> Enum.with_index()
      |> Enum.map_reduce(%{}, fn {output, number}, named ->
        if name = name(owners[number]) do
          {%{name: name, after: nil}, Map.put(named, number, name)}
        else
          before = named[Enum.max(inputs[number] || [nil])]
          {%{name: to_string(kind(output)), after: before}, Map.put(named, number, before)}
        end
      end)

    List.to_tuple(layers)
  end

  defp group(pairs), do: Enum.group_by(pairs, &elem(&1, 0), &elem(&1, 1))

  # A layer may keep its parameters in groups, as an LSTM does.
  defp name(nil), do: nil

  defp name(paths) do
    shared = paths |> Enum.zip_with(&Enum.uniq/1) |> Enum.take_while(&match?([_], &1))
    Enum.join(if(shared == [], do: List.last(paths), else: Enum.concat(shared)), ".")
  end

  # For each parameter of a model, the keys of its layer. A loop has its own nodes for those it carries.
  defp paths(arguments, edges) do
    given = Map.new(Enum.flat_map(arguments, &parameters(&1, nil)))

    for {%{data: %Expr{op: :while, args: [initial, state | _]}}, _} <- edges,
        {outer, inner} <- Enum.zip(Tree.leaves(initial), Tree.leaves(state)),
        reduce: given do
      paths ->
        if path = paths[outer.data.id], do: Map.put(paths, inner.data.id, path), else: paths
    end
  end

  # `keys` are innermost first, and `nil` outside a model's state.
  defp parameters(%T{data: %Expr{id: id}}, [_own | [_ | _] = keys]),
    do: [{id, Enum.reverse(keys)}]

  defp parameters(%T{}, _keys), do: []

  defp parameters(%{__struct__: Axon.ModelState, data: data}, keys),
    do: parameters(data, keys || [])

  defp parameters(%{} = map, keys) do
    Enum.flat_map(Map.to_list(map), fn {key, value} ->
      parameters(value, if(keys && is_binary(key), do: [key | keys], else: keys))
    end)
  end

  defp parameters(tuple, keys) when is_tuple(tuple),
    do: tuple |> Tuple.to_list() |> Enum.flat_map(&parameters(&1, keys))

  defp parameters(_other, _keys), do: []
end
