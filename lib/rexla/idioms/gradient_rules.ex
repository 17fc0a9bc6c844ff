defmodule Rexla.Idioms.GradientRules do
  @moduledoc false
  # Mends what Nx's gradient rules for single ops get wrong.
  #
  # Nothing marks a node as part of a gradient. So a mistake is known by the exact form that Nx gives
  # it, and only on operands that are being differentiated.

  alias Nx.Defn.Expr
  alias Nx.Tensor, as: T
  alias Rexla.Idioms.GradientRules.{Clip, Windows}
  alias Rexla.Tree

  @typep tensor :: Rexla.Value.tensor()

  @typedoc "For an id, the nodes that have it as an operand. Only differentiated nodes are listed."
  @type users :: %{term() => [tensor()]}

  @typedoc "For an id, a function from that node, with its operands mended, to its replacement."
  @type repairs :: [{term(), (tensor() -> tensor())}]

  @doc "Mends the gradients of whatever depends on an argument of `grad`."
  @spec rewrite([tensor()]) :: [tensor()]
  def rewrite(roots) do
    nodes = Tree.nodes(roots, :all)

    if Enum.any?(nodes, &argument?/1) do
      marked = List.foldr(nodes, MapSet.new(), &mark/2)
      mend(roots, Enum.filter(nodes, &(&1.data.id in marked)))
    else
      roots
    end
  end

  @doc "Mends `gradients`, which are those of `outputs` for all their parameters."
  @spec rewrite([tensor()], [tensor()]) :: [tensor()]
  def rewrite(gradients, outputs), do: mend(gradients, Tree.nodes(gradients ++ outputs, :scope))

  defp argument?(node), do: match?(%{op: :metadata, args: [_, %{Nx.Defn.Grad => _}]}, node.data)

  defp mark(node, marked) do
    if argument?(node) or Enum.any?(Tree.operands(node, :scope), &(&1.data.id in marked)),
      do: MapSet.put(marked, node.data.id),
      else: marked
  end

  defp mend(roots, nodes) do
    users =
      for(node <- nodes, operand <- Tree.operands(node, :scope), do: {operand.data.id, node})
      |> Enum.group_by(&elem(&1, 0), &elem(&1, 1))

    case Map.new(Clip.repairs(nodes, users) ++ Windows.repairs(nodes, users) ++ sigmoids(nodes)) do
      repairs when repairs == %{} ->
        roots

      repairs ->
        repair = fn old, new, _ -> Map.get(repairs, old.data.id, & &1).(new) end
        Tree.tracing(fn -> elem(Tree.rewrite(roots, :all, repair), 0) end)
    end
  end

  # Nx writes the slope of a sigmoid as exp(-x) σ(x) σ(x), whose first factor overflows for x under
  # -88 in f32, and under -11 in f16. The first two factors are σ(-x).
  defp sigmoids(nodes) do
    for %T{data: %Expr{op: :multiply, id: id, args: [exp, sigmoid]}} <- nodes,
        %Expr{op: :sigmoid, args: [x]} <- [sigmoid.data],
        %Expr{op: :exp, args: [%T{data: %Expr{op: :negate, args: [same]}}]} <- [exp.data],
        same.data.id == x.data.id do
      {id, fn %T{data: %Expr{args: [exp, _]}} -> Nx.sigmoid(Tree.bare(hd(exp.data.args))) end}
    end
  end
end
