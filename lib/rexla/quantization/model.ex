defmodule Rexla.Quantization.Model do
  @moduledoc false
  # Finds the layers of an Axon model, inside its blocks too, and rewrites those that are quantised.
  #
  # Axon numbers unnamed layers by their `op_name` as it compiles them, parents first. The walk here
  # has the same order, and a rewritten node keeps its `op_name`, so no layer's name changes.

  alias Rexla.Quantization.{Layer, Layout, Ops, State}

  # Axon is optional.
  @compile {:no_warn_undefined, Axon}
  @dialyzer {:no_unknown, quantize: 4, frozen: 2, named: 1, body: 1}

  @typedoc "For each quantised layer, the type that its kernel had, and the layer that has its weights."
  @type plan :: %{Layer.path() => %{type: Nx.Type.t(), tied_to: Layer.path() | nil}}

  @doc "The nodes that have parameters, or are tied to another's, parents first."
  @spec layers(term()) :: [Layer.t()]
  def layers(model) when is_struct(model, Axon), do: layers(model, [], true)

  def layers(other),
    do: raise(ArgumentError, "expected an Axon model, got: #{inspect(other, limit: 5)}")

  defp layers(model, scope, last?) do
    nodes = named(model)
    followed = followed(nodes)

    Enum.flat_map(nodes, fn {node, name} ->
      last? = last? and not MapSet.member?(followed, node.id)

      cond do
        node.op == :block ->
          layers(body(node), scope ++ [name], last?)

        node.parameters == [] and not quantized?(node) ->
          []

        true ->
          [
            %Layer{
              path: scope ++ [name],
              node: node,
              kind: kind(node),
              last?: last?,
              quantized?: quantized?(node)
            }
          ]
      end
    end)
  end

  @doc "The plan by which a model of these layers was rewritten."
  @spec plan([Layer.t()]) :: plan()
  def plan(layers) do
    for %{path: path, node: %{meta: %{__MODULE__ => entry}}} <- layers,
        into: %{},
        do: {path, entry}
  end

  @doc "The model with the layers of `plan` reading their codes and scales, which `tensors` has."
  @spec rewrite(struct(), plan(), State.tensors()) :: struct()
  def rewrite(model, plan, tensors), do: rewrite(model, plan, tensors, [])

  defp rewrite(model, plan, tensors, scope) do
    nodes =
      Enum.flat_map(named(model), fn {node, name} ->
        path = scope ++ [name]

        cond do
          node.op == :block -> [put_body(node, rewrite(body(node), plan, tensors, path))]
          kind(node) && plan[path] -> quantize(node, path, plan[path], tensors)
          true -> [node]
        end
      end)

    %{model | nodes: Map.new(nodes, &{&1.id, &1})}
  end

  defp quantize(node, path, %{type: type, tied_to: tied_to} = entry, tensors) do
    owner = tied_to || path
    [codes, scales] = for name <- ~w(codes scales), do: tensors[owner ++ [name]]
    weights = [frozen("codes", codes), frozen("scales", scales)]
    {rows, _inputs} = Layout.shape(codes, scales)
    # A bias's shape is a function of the node's parents, and a tied node gains one.
    biases = for bias <- tl(node.parameters), do: %{bias | template: Nx.template({rows}, type)}
    name = if kind(node) == :embedding, do: :embedding, else: :dense
    meta = Map.put(Map.new(node.meta || %{}), __MODULE__, entry)
    node = %{node | opts: [type: node.policy.compute || type], meta: meta}

    if tied_to do
      shared = Axon.layer(&Ops.shared/3, weights, name: List.last(owner), op_name: :tied_weights)

      [
        with_op(%{node | parent: node.parent ++ [shared.output], parameters: biases}, name),
        shared.nodes[shared.output]
      ]
    else
      [with_op(%{node | parameters: weights ++ biases}, name)]
    end
  end

  defp with_op(node, name) do
    args =
      Enum.map(node.parent, fn _ -> :layer end) ++
        Enum.map(node.parameters, fn _ -> :parameter end)

    %{node | op: Function.capture(Ops, name, length(args) + 1), args: args}
  end

  # Axon passes an initializer the type of the policy, which is not for these.
  defp frozen(name, %{type: type} = tensor) do
    zeros = fn shape, _type -> Nx.broadcast(Nx.tensor(0, type: type), shape) end
    %{Axon.parameter(name, Nx.to_template(tensor), initializer: zeros) | frozen: true}
  end

  defp kind(%{op: op, parent: [_], parameters: [%{name: "kernel"} | _]})
       when op in [:dense, :embedding], do: op

  defp kind(%{op_name: :dense_transposed, op: op, parameters: [%{name: "kernel"} | _]}),
    do: if(module(op) == Bumblebee.Layers, do: :dense_transposed)

  defp kind(_node), do: nil

  defp quantized?(node), do: module(node.op) in [Ops, Axon.Quantization.Layers]

  defp module(op), do: if(is_function(op), do: elem(Function.info(op, :module), 1))

  # The nodes whose output reaches a dense layer or a block.
  defp followed(nodes) do
    List.foldr(nodes, MapSet.new(), fn {node, _name}, followed ->
      if node.op == :block or kind(node) in [:dense, :dense_transposed] or
           MapSet.member?(followed, node.id),
         do: Enum.into(node.parent, followed),
         else: followed
    end)
  end

  # The uses of one block share a name.
  defp named(model) do
    {nodes, _} =
      model
      |> Axon.reduce_nodes([], &[&1 | &2])
      |> Enum.map_reduce({%{}, %{}}, fn node, {counts, blocks} = names ->
        block = if node.op == :block, do: node.opts[:block_id]

        if block && is_map_key(blocks, block) do
          {{node, blocks[block]}, names}
        else
          name = node.name.(node.op_name, counts)

          {{node, name},
           {Map.update(counts, node.op_name, 1, &(&1 + 1)), Map.put(blocks, block, name)}}
        end
      end)

    nodes
  end

  defp body(%{op: :block, parent: parents, opts: opts}),
    do:
      apply(opts[:block_fun], Enum.with_index(parents, fn _, i -> Axon.input("subgraph#{i}") end))

  defp put_body(node, body),
    do: %{
      node
      | opts: Keyword.replace!(node.opts, :block_fun, constant(length(node.parent), body))
    }

  for arity <- 0..128 do
    defp constant(unquote(arity), value),
      do: fn unquote_splicing(List.duplicate(Macro.var(:_, nil), arity)) -> value end
  end
end
