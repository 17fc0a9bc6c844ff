defmodule Rexla.Idioms.LinearAlgebra.DefaultBody do
  @moduledoc false
  # Nx's gradient of a factorisation traces the block's default body again. Its rule then uses that
  # body's factors, beside cotangents that come from the block's. Where it has no rule, as for
  # `eigh` and for second derivatives, it differentiates the body's loops.
  #
  # The factors become the native ones, and the derivatives of the loops become closed forms. The
  # signs of the two algorithms differ, so this is done only if nothing of the body is left in use.
  # Otherwise the body stays, and the block takes its signs.

  alias Nx.Block.LinAlg
  alias Nx.Defn.Expr
  alias Nx.Tensor, as: T
  alias Rexla.Idioms.LinearAlgebra.{Derivative, Index, Operand, Pattern, Signs}
  alias Rexla.Idioms.LoopGradient.Precision
  alias Rexla.{Lowering, Tree}

  # Options are constants in a body. These values mark them, so that any others match.
  @eps 0.4375
  @max_iter 54_321
  @wildcards [@eps, @eps * @eps, @max_iter]

  # Nx loses terms when it differentiates the body's branches twice, where it does not raise itself.
  @second_derivative "Nx's second derivatives of Nx.LinAlg.svd/2, and so of pinv/2, are wrong. " <>
                       "Use Nx.LinAlg.eigh/2 or Nx.LinAlg.invert/1 of the Gram matrix instead"

  # Nx gives real cotangents to the complex state of the body's loops.
  @complex_eigh "Nx's gradient of Nx.LinAlg.eigh/2 is wrong for complex matrices. Use the real " <>
                  "matrix [[re, -im], [im, re]] instead, which has each eigenvalue twice"

  @spec replacements([Operand.t()], Index.t()) :: Index.replacements()
  def replacements(operands, index) do
    {found, _seen} = Enum.flat_map_reduce(operands, MapSet.new(), &search(&1, &2, index))

    # Each gradient traces a body of its own. If one stays, all for that operand keep its signs.
    kept = for {:body, key, _} <- found, do: key

    for {signs, key, replacements} <- found,
        signs == :body or key not in kept,
        pair <- replacements,
        into: %{},
        do: pair
  end

  # A body's own nodes have the name too, and need no second look.
  defp search({view, name}, seen, index) do
    if {view.data.id, name} in seen do
      {[], seen}
    else
      x = Tree.bare(view)
      {found, nodes} = Enum.unzip(for fun <- factorisations(name, x), do: replace(fun, x, index))
      seen = for node <- Enum.concat(nodes), into: seen, do: {node.data.id, name}
      {Enum.concat(found), seen}
    end
  end

  # Nx differentiates `qr` only where `r` is square, and there the mode makes no difference.
  defp factorisations(:collapsed_axes, %T{shape: {_, n, n}}) do
    eigh = &Nx.LinAlg.eigh(&1, eps: @eps, max_iter: @max_iter)
    [&Nx.LinAlg.qr(&1, eps: @eps), eigh, &Nx.LinAlg.cholesky/1, &Nx.LinAlg.lu/1]
  end

  defp factorisations(:collapsed_axes, _x), do: [&Nx.LinAlg.qr(&1, eps: @eps)]
  defp factorisations(:vector, %T{type: {:c, _}}), do: []

  defp factorisations(:vector, _x) do
    for full? <- [true, false], do: &Nx.LinAlg.svd(&1, full_matrices?: full?, max_iter: @max_iter)
  end

  # Returns the replacements for one factorisation of `x` along with whose signs they have, and the
  # nodes that belong to it.
  defp replace(factorise, x, index) do
    case trace(factorise, x) do
      nil -> {[], []}
      {block, callback} -> replace(block, callback, x, index)
    end
  end

  # A body that Nx cannot trace for this operand has no copy.
  defp trace(factorise, x) do
    [block, _args, _body, callback] = node_of(hd(Tree.leaves(factorise.(x)))).data.args
    {block, callback}
  rescue
    _ in [ArgumentError, CompileError] -> nil
  end

  defp node_of(%T{data: %Expr{op: :elem, args: [tuple, _]}}), do: tuple
  defp node_of(node), do: node

  defp replace(block, callback, x, index) do
    default = fn _block, a -> callback.(block, a) end
    native = &Tree.leaves(Expr.block(Lowering.Block.unflushed(block), nil, [&1], default))
    body = fn a -> block |> callback.(a) |> Tree.leaves() |> Enum.map(&without_rule/1) end

    source = if is_struct(block, LinAlg.Eigh), do: Operand.source(x), else: x
    pattern = %Pattern{index: index, source: source, wildcards: @wildcards}
    template = body.(x)
    factors = Enum.zip_with(template, native.(x), &copies(pattern, &1, &2)) |> Enum.concat()

    # The factors themselves may be unused, as in the gradient of a sum of eigenvalues.
    loops =
      for %T{data: %Expr{op: :while}} = loop <- Pattern.own_nodes(pattern, template),
          match <- Pattern.matches(pattern, [loop]),
          do: {[], Map.values(match)}

    view = &Operand.sliced_like(x, source, &1)
    derivatives = Derivative.copies(block, pattern, &body.(view.(&1)), native, view)
    settle(factors ++ loops, derivatives, block, x, index)
  end

  # A gradient uses the factors without the metadata that holds its rule.
  defp without_rule(node) do
    case node.data do
      %Expr{op: :metadata, args: [factor, _]} -> factor
      %Expr{op: :elem, args: [%{data: %{op: :metadata} = rule}, at]} -> elem(hd(rule.args), at)
      %Expr{} -> node
    end
  end

  defp copies(pattern, template, native) do
    for match <- Pattern.matches(pattern, [template]),
        do: {[{match[template.data.id], native}], Map.values(match)}
  end

  # Adds derivatives of higher order until the copies account for every use of their nodes.
  defp settle(copies, derivatives, block, x, index) do
    {pairs, nodes} = {Enum.flat_map(copies, &elem(&1, 0)), Enum.flat_map(copies, &elem(&1, 1))}
    key = {block.__struct__, List.last(unviewed(x)).data.id}

    cond do
      closed?(pairs, nodes, index) ->
        {[{:native, key, replaced(pairs, block, index)}], nodes}

      derivatives != [] ->
        settle(copies ++ hd(derivatives).(), tl(derivatives), block, x, index)

      is_struct(block, LinAlg.Eigh) and Nx.Type.complex?(x.type) ->
        raise ArgumentError, @complex_eigh

      is_struct(block, LinAlg.SVD) ->
        raise ArgumentError, @second_derivative

      Signs.free?(block) ->
        {[{:body, key, with_body_signs(block, x, index)}], nodes}

      true ->
        {[{:native, key, replaced(pairs, block, index)}], nodes}
    end
  end

  defp closed?(pairs, nodes, index) do
    inside = Map.new(nodes, &{&1.data.id, &1})

    inside
    |> Map.drop(for {node, _} <- pairs, do: node.data.id)
    |> Enum.all?(fn {_, node} ->
      Enum.all?(Index.users(index, node), &is_map_key(inside, &1.data.id))
    end)
  end

  defp replaced(pairs, block, index) do
    pairs =
      if is_struct(block, LinAlg.LU),
        do: pairs ++ Enum.flat_map(pairs, &untransposed(&1, index)),
        else: pairs

    Map.new(pairs, fn {node, new} -> {node.data.id, Precision.declare(new, node.type)} end)
  end

  # With `a = p l u`, the cotangent of `a` is `p` times that of `l u`. Nx's rule multiplies by the
  # transpose of `p`, which is the same only if the rows change places in pairs.
  defp untransposed({node, %T{data: %Expr{op: :elem, args: [_, 0]}}}, index) do
    for p <- [node | users(index, node, :reshape)], transposed <- users(index, p, :transpose) do
      {transposed, Tree.bare(p)}
    end
  end

  defp untransposed(_pair, _index), do: []

  defp with_body_signs(%module{}, x, index) do
    for operand <- unviewed(x),
        %T{data: %Expr{args: [%^module{} | _]}} = block <- users(index, operand, :block),
        pair <- Signs.replacements(block, index, & &1),
        into: %{},
        do: pair
  end

  defp unviewed(x), do: [x | if(x.data.op == :reshape, do: x.data.args, else: [])]

  defp users(index, node, op), do: Enum.filter(Index.users(index, node), &(&1.data.op == op))
end
