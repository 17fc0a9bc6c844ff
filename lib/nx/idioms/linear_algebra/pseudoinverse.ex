defmodule Rexla.Idioms.LinearAlgebra.Pseudoinverse do
  @moduledoc false
  # `Nx.LinAlg.pinv/2` branches on whether its operand is 0, and Nx's gradient of a branch counts some
  # terms twice. It pulls the branch's cotangent back all the way to the gradient's inputs, and takes
  # along each cotangent that is waiting on the way. Those are then pulled back outside it too.
  #
  # The gradient's branch is affine in the cotangent that `pinv` gives to its operand. So what it
  # gives for a cotangent of 0 is exactly what it should not have taken along.

  alias Nx.Defn.{Composite, Expr}
  alias Nx.Tensor, as: T
  alias Rexla.Idioms.LinearAlgebra.{Derivative, Index, Pattern}
  alias Rexla.{Tree, Value}

  # Marks the option's constant, so that any other matches.
  @eps 0.4375

  @doc "The operands of branches that test as `pinv` does."
  @spec operands([Value.tensor()]) :: [Value.tensor()]
  def operands(nodes), do: nodes |> Enum.flat_map(&tested/1) |> Enum.uniq_by(& &1.data.id)

  @spec rewrite([Value.tensor()], [Value.tensor()], Index.t()) :: [Value.tensor()]
  def rewrite(roots, operands, index) do
    branches =
      for a <- operands,
          terms <- cotangents(Tree.bare(a), index),
          branch <- gradient_branches(terms, a, index),
          into: %{},
          do: {branch.data.id, terms}

    if branches == %{}, do: roots, else: mend_all(roots, branches)
  end

  defp tested(node) do
    with %Expr{op: :cond, args: [[{test, _}], _]} <- node.data,
         %Expr{op: :all, args: [small | _]} <- test.data,
         %Expr{op: :less_equal, args: [%T{data: %Expr{op: :abs, args: [a]}}, _]} <- small.data do
      [a]
    else
      _ -> []
    end
  end

  # For each gradient of `pinv(a)`, the terms of the cotangent that it gives to `a`. A real result
  # that goes into complex arithmetic gets a complex cotangent, for which Nx writes other nodes.
  defp cotangents(a, index) do
    for type <- Enum.uniq([Nx.Type.to_floating(a.type), Nx.Type.to_complex(a.type)]),
        {hole, terms} <- List.wrap(trace(a, type)),
        pattern = %Pattern{index: index, source: a, holes: [hole], wildcards: [@eps]},
        match <- Pattern.matches(pattern, terms),
        do: Enum.map(terms, &match[&1.data.id])
  end

  defp trace(a, type) do
    inverse = &[Nx.LinAlg.pinv(hd(&1), eps: @eps)]
    hole = Expr.parameter(%{hd(inverse.([a])) | type: type}, nil, 0)
    [%T{data: %Expr{op: :cond} = branch}] = Derivative.pullback(inverse, 1).([a, hole])
    {hole, Derivative.terms(List.last(branch.args))}
  rescue
    # Nx refuses this gradient for wide matrices and batches, each with an error of another kind.
    _ -> nil
  end

  # The nearest branches above the terms that test `a`.
  defp gradient_branches(terms, a, index), do: climb(terms, a.data.id, index, %{}, [])

  defp climb([], _id, _index, _seen, found), do: found

  defp climb([node | rest], id, index, seen, found) do
    above = Map.put(seen, node.data.id, true)

    cond do
      is_map_key(seen, node.data.id) ->
        climb(rest, id, index, seen, found)

      match?([%T{data: %Expr{id: ^id}}], tested(node)) ->
        climb(rest, id, index, above, [node | found])

      true ->
        climb(Index.users(index, node) ++ rest, id, index, above, found)
    end
  end

  defp mend_all(roots, branches) do
    replaces? = replaces_waiting?()

    {roots, _} =
      Tree.rewrite(roots, :all, fn %T{data: %Expr{id: id}}, node, done ->
        case branches do
          %{^id => terms} -> mend(node, Enum.map(terms, &done[&1.data.id]), replaces?)
          %{} -> node
        end
      end)

    roots
  end

  # For an operand of 0 the branch gives nothing but what was waiting at the inputs themselves.
  defp mend(%T{data: %Expr{args: [[{test, waiting}], results]}} = node, terms, replaces?) do
    zeros = &Derivative.like(0, &1)
    extra = Tree.substitute(Tree.leaves(results), Map.new(terms, &{&1.data.id, zeros.(&1)}))
    waiting = if replaces?, do: waiting, else: Composite.traverse(waiting, zeros)

    {results, []} =
      Composite.traverse(results, Enum.zip(extra, Tree.leaves(waiting)), fn
        result, [{extra, kept} | rest] ->
          mended = Nx.add(Nx.subtract(Tree.bare(result), Tree.bare(extra)), Tree.bare(kept))
          {%{result | data: mended.data}, rest}
      end)

    Nx.Defn.Tree.put_args(node, [[{test, waiting}], results])
  end

  # Nx 0.12 adds the branch to what was waiting at the inputs, and 0.13 puts it in its place.
  defp replaces_waiting? do
    a = Expr.parameter(nil, {:f, 32}, {}, 0)
    gradient = Nx.Defn.grad(a, &Nx.multiply(&1, Expr.cond([{Nx.less(&1, 0), Nx.sin(&1)}], &1)))
    gradient.data.op == :cond
  end
end
