defmodule Rexla.Idioms.LinearAlgebra.Signs do
  @moduledoc false
  # Native factors of `qr`, `eigh` and `svd` with the signs that Nx's default body would give them.
  #
  # Wherever a gradient runs that body, the cotangents must fit its factors. Only running the body
  # tells its signs, so this costs as much as the body. Its values are never used: they are lost
  # for small and large matrices, and then the native signs stay.

  alias Nx.Block.LinAlg
  alias Nx.Defn.Expr
  alias Nx.Tensor, as: T
  alias Rexla.Idioms.LinearAlgebra.Index
  alias Rexla.{Tree, Value}

  @spec free?(struct()) :: boolean()
  def free?(%module{}), do: module in [LinAlg.QR, LinAlg.Eigh, LinAlg.SVD]

  @doc "The block's results for `Nx.Defn.Evaluator`, which gives the blocks in a body such signs too."
  @spec evaluated(struct(), Value.tensor(), function()) :: tuple()
  def evaluated(block, operand, callback),
    do: block |> factors(operand, callback, &nested/1) |> List.to_tuple()

  @doc "Replacements for the results of a block node. `prepare` rewrites the results of its body."
  @spec replacements(Value.tensor(), Index.t(), ([Value.tensor()] -> [Value.tensor()])) ::
          Index.replacements()
  def replacements(%T{data: %Expr{args: [block, [operand], _, callback]}} = node, index, prepare) do
    factors = factors(block, operand, callback, prepare)

    for %T{data: %Expr{op: :elem, id: id, args: [_, position]}} <- Index.users(index, node),
        into: %{},
        do: {id, Enum.at(factors, position)}
  end

  defp nested(roots) do
    nodes = Index.nodes(roots)
    index = Index.new(nodes)

    replacements =
      for %T{data: %Expr{op: :block, args: [block | _]}} = node <- nodes,
          free?(block),
          pair <- replacements(node, index, &nested/1),
          into: %{},
          do: pair

    Index.substitute(roots, replacements)
  end

  defp factors(block, operand, callback, prepare) do
    native = Tree.leaves(Expr.block(block, nil, [operand], callback))
    body = Index.as_written(operand, &prepare.(Tree.leaves(callback.(block, &1))))

    aligned =
      align(block, Enum.map(native, &Tree.bare/1), Enum.map(body, &Tree.bare/1))

    Enum.zip_with(native, aligned, &%{&1 | data: Nx.as_type(&2, &1.type).data})
  end

  defp align(%LinAlg.QR{}, [q, r], [their_q, _]) do
    phases = phases(overlaps(q, their_q, -2))
    [scale(q, phases, -2), Nx.triu(scale(r, conjugate(phases), -1))]
  end

  defp align(%LinAlg.Eigh{}, [w, v], [their_w, their_v]) do
    order = order(Nx.real(w), Nx.real(their_w))
    v = Nx.take_along_axis(v, Nx.broadcast(Nx.new_axis(order, -2), v.shape), axis: -1)
    [Nx.take_along_axis(w, order, axis: -1), scale(v, phases(overlaps(v, their_v, -2)), -2)]
  end

  # Vectors that have no singular value reach no gradient, and stay as they are.
  defp align(%LinAlg.SVD{}, [u, s, vt], [their_u, _, their_vt]) do
    k = Nx.axis_size(s, -1)
    [left, right] = [overlaps(u, their_u, -2), overlaps(vt, their_vt, -1)]

    both =
      Nx.add(
        Nx.slice_along_axis(left, 0, k, axis: -1),
        Nx.slice_along_axis(right, 0, k, axis: -1)
      )

    padded =
      &phases(Nx.put_slice(Nx.broadcast(0, &1.shape), Enum.map(&1.names, fn _ -> 0 end), both))

    [scale(u, padded.(left), -2), s, scale(vt, padded.(right), -1)]
  end

  # Eigenvalues go by magnitude, so rounding decides between `x` and `-x`. Theirs is the order only
  # where it differs in no more than that.
  defp order(w, their_w) do
    ranks = their_w |> Nx.argsort(axis: -1, stable: true) |> Nx.argsort(axis: -1)
    order = Nx.take_along_axis(Nx.argsort(w, axis: -1, stable: true), ranks, axis: -1)
    sizes = Nx.abs(w)
    changes = Nx.abs(Nx.subtract(Nx.take_along_axis(sizes, order, axis: -1), sizes))

    slack =
      Nx.multiply(
        Nx.reduce_max(sizes, axes: [-1], keep_axes: true),
        Nx.multiply(Nx.Constants.epsilon(w.type), 16)
      )

    tied? = Nx.all(Nx.less_equal(changes, slack), axes: [-1], keep_axes: true)
    Nx.select(Nx.broadcast(tied?, w.shape), order, Nx.iota(w.shape, axis: -1))
  end

  defp overlaps(ours, theirs, axis),
    do: Nx.sum(Nx.multiply(conjugate(ours), theirs), axes: [axis])

  # An overlap of unit vectors that is tiny, huge or NaN says that the body has failed.
  defp phases(overlaps) do
    sizes = Nx.abs(overlaps)
    usable? = Nx.logical_and(Nx.greater(sizes, 1.0e-3), Nx.less(sizes, 1.0e3))
    Nx.select(usable?, Nx.divide(overlaps, sizes), 1)
  end

  defp scale(a, phases, axis), do: Nx.multiply(a, Nx.new_axis(phases, axis))

  defp conjugate(%T{type: {:c, _}} = a), do: Nx.conjugate(a)
  defp conjugate(a), do: a
end
