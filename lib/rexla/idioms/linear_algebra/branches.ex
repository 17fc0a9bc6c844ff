defmodule Rexla.Idioms.LinearAlgebra.Branches do
  @moduledoc false
  # `Nx.LinAlg.pinv/2` branches on whether its operand is 0, and Nx's gradient of a branch counts some
  # terms twice. It pulls the branch's cotangent back all the way to the gradient's inputs, and takes
  # along each cotangent that is waiting on the way. Those are then pulled back outside it too.
  #
  # `invert` branches on its determinant. Its own rule hides that from a first derivative, but not from
  # a second, nor from a third of `qr`, whose rule inverts.
  #
  # The gradient's branch is affine in the cotangent that the function gives to its operand. So what
  # it gives for a cotangent of 0 is exactly what it should not have taken along.

  alias Nx.Block.LinAlg
  alias Nx.Defn.{Composite, Expr}
  alias Nx.Tensor, as: T
  alias Rexla.Idioms.LinearAlgebra.{Derivative, Index, Pattern}
  alias Rexla.{Tree, Value}

  # Marks the option's constant, so that any other matches.
  @eps 0.4375

  @type operand :: {:pinv | :invert, Value.tensor()}

  @doc "The operands of branches that test as `pinv` or `invert` does."
  @spec operands([Value.tensor()]) :: [operand()]
  def operands(nodes), do: nodes |> Enum.flat_map(&tested/1) |> Enum.uniq_by(&key/1)

  @spec rewrite([Value.tensor()], [operand()], Index.t()) :: [Value.tensor()]
  def rewrite(roots, operands, index) do
    branches =
      for {name, a} = operand <- operands,
          terms <- cotangents(name, Tree.bare(a), index),
          branch <- gradient_branches(terms, operand, index),
          into: %{},
          do: {branch.data.id, terms}

    if branches == %{}, do: roots, else: mend_all(roots, branches)
  end

  defp key({name, a}), do: {name, a.data.id}

  # A batch is inverted unless all its matrices are singular.
  defp tested(%T{data: %Expr{op: :cond, args: [[{test, _}], _]}}) do
    case test.data do
      %Expr{op: :all, args: [small | _]} ->
        Enum.map(bounded(small), &{:pinv, &1}) ++ singular(small)

      %Expr{} ->
        singular(test)
    end
  end

  defp tested(_node), do: []

  defp singular(test) do
    for %T{data: %Expr{op: :block, args: [%LinAlg.Determinant{}, [a] | _]}} <- bounded(test),
        do: {:invert, a}
  end

  defp bounded(%T{data: %Expr{op: :less_equal, args: [%T{data: %Expr{op: :abs} = size}, _]}}),
    do: size.args

  defp bounded(_test), do: []

  # For each gradient of the branch, the terms of the cotangent that it gives to `a`. A real result
  # that goes into complex arithmetic gets a complex cotangent, for which Nx writes other nodes.
  defp cotangents(name, a, index) do
    for type <- Enum.uniq([Nx.Type.to_floating(a.type), Nx.Type.to_complex(a.type)]),
        {hole, terms} <- List.wrap(trace(name, a, type)),
        pattern = %Pattern{index: index, source: a, holes: [hole], wildcards: [@eps]},
        match <- Pattern.matches(pattern, terms),
        do: Enum.map(terms, &match[&1.data.id])
  end

  defp trace(name, a, type) do
    inverse = &[branch(name, hd(&1))]
    hole = Expr.parameter(%{hd(inverse.([a])) | type: type}, nil, 0)
    [%T{data: %Expr{op: :cond} = branch}] = Derivative.pullback(inverse, 1).([a, hole])
    {hole, Derivative.terms(List.last(branch.args))}
  rescue
    # Nx refuses this gradient for wide matrices and batches, each with an error of another kind.
    _ -> nil
  end

  defp branch(:pinv, a), do: Nx.LinAlg.pinv(a, eps: @eps)
  defp branch(:invert, a), do: hd(Nx.LinAlg.invert(a).data.args)

  # The nearest branches above the terms that test the operand.
  defp gradient_branches(terms, operand, index), do: climb(terms, key(operand), index, %{}, [])

  defp climb([], _key, _index, _seen, found), do: found

  defp climb([node | rest], key, index, seen, found) do
    above = Map.put(seen, node.data.id, true)

    cond do
      is_map_key(seen, node.data.id) ->
        climb(rest, key, index, seen, found)

      key in Enum.map(tested(node), &key/1) ->
        climb(rest, key, index, above, [node | found])

      true ->
        climb(Index.users(index, node) ++ rest, key, index, above, found)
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
