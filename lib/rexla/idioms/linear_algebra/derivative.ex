defmodule Rexla.Idioms.LinearAlgebra.Derivative do
  @moduledoc false
  # Nx's derivatives through the loops of a default body, and the closed forms that replace them.
  #
  # The template of order `k` is Nx's pullback of the one of order `k - 1`, with a hole for each
  # cotangent. Its replacement is the same chain of pullbacks, of the native factorisation with the
  # rule below. All tensors here are batches of matrices or vectors, and the factors are real.

  alias Nx.Block.LinAlg
  alias Nx.Defn.{Expr, Kernel}
  alias Nx.Tensor, as: T
  alias Rexla.Idioms.LinearAlgebra.Pattern
  alias Rexla.{Tree, Value}

  # Nx has a rule for the first derivative of all but `eigh`, so these reach the second.
  @orders %{LinAlg.Eigh => 2, LinAlg.QR => 1, LinAlg.Cholesky => 1}

  @typedoc "Nodes of the program with their replacements, and all nodes of the copy that has them."
  @type copy :: {[{Value.tensor(), Value.tensor()}], [Value.tensor()]}
  @typep of_tensors :: ([Value.tensor()] -> [Value.tensor()])
  @typep factorise :: (Value.tensor() -> [Value.tensor()])

  @doc """
  Functions that find copies, the likeliest first. `body` factors the pattern's source, and
  `native` what `view` takes from that.
  """
  @spec copies(struct(), Pattern.t(), factorise(), factorise(), (Value.tensor() -> Value.tensor())) ::
          [(-> [copy()])]
  def copies(_block, %Pattern{source: %T{type: {:c, _}}}, _body, _native, _view), do: []

  def copies(%module{} = block, pattern, body, native, view) do
    traced = fn [a] -> body.(a) end
    closed = fn [a] -> differentiable(block, native, view.(a)) end

    for kinds <- [[:real], [:real, :complex]],
        order <- 1..Map.get(@orders, module, 0)//1,
        do: fn -> find(order, kinds, pattern, traced, closed) end
  end

  @doc "The terms of a sum."
  @spec terms(Value.tensor()) :: [Value.tensor()]
  def terms(%T{data: %Expr{op: :add, args: [a, b]}}), do: terms(a) ++ terms(b)
  def terms(node), do: [node]

  @doc "`value` with the type and the extents of `node`."
  @spec like(Value.tensor() | number(), Value.tensor()) :: Value.tensor()
  def like(value, node) do
    {type, shape} = Value.spec(node)
    value |> Expr.tensor() |> Tree.bare() |> Nx.as_type(type) |> Nx.broadcast(shape)
  end

  @doc "From a function of `count` tensors, the one from those and its results' cotangents to theirs."
  @spec pullback(of_tensors(), pos_integer()) :: of_tensors()
  def pullback(fun, count) do
    fn args ->
      {inputs, cotangents} = Enum.split(args, count)

      seeded = &seed(fun.(Tuple.to_list(&1)), cotangents)
      inputs |> List.to_tuple() |> Nx.Defn.grad(seeded) |> Tuple.to_list()
    end
  end

  # A scalar whose gradient starts from these cotangents.
  defp seed(outputs, cotangents),
    do: Kernel.custom_grad(Expr.tensor(0.0), outputs, fn _ -> cotangents end)

  defp find(0, _kinds, pattern, traced, closed) do
    source = Tree.bare(pattern.source)

    # Nx adds up what each use gives to a tensor in an order that depends on the whole program. So
    # the terms are matched, and the widest takes the whole sum.
    for {output, position} <- Enum.with_index(traced.([source | pattern.holes])),
        terms = terms(output),
        match <- Pattern.matches(pattern, terms) do
      cotangents = for hole <- pattern.holes, do: like(match[hole.data.id] || 0, hole)
      sum = Enum.at(closed.([source | cotangents]), position)
      [first | rest] = terms |> Enum.map(&match[&1.data.id]) |> Enum.sort_by(& &1.type, :desc)
      nodes = match |> Map.drop(Enum.map(pattern.holes, & &1.data.id)) |> Map.values()
      {[{first, sum} | for(term <- rest, do: {term, like(0, term)})], nodes}
    end
  end

  defp find(order, kinds, %Pattern{source: source, holes: holes} = pattern, traced, closed) do
    inputs = [Tree.bare(source) | holes]
    [next, next_closed] = for fun <- [traced, closed], do: pullback(fun, length(inputs))

    for more <- holes(traced.(inputs), kinds),
        copy <- find(order - 1, kinds, %{pattern | holes: holes ++ more}, next, next_closed),
        do: copy
  end

  # Each choice of a hole for each output. A real one that goes into complex arithmetic gets a
  # complex cotangent, for which Nx writes other nodes.
  defp holes([], _kinds), do: [[]]

  defp holes([output | outputs], kinds) do
    for kind <- kinds, rest <- holes(outputs, kinds) do
      type = if kind == :complex, do: Nx.Type.to_complex(output.type), else: output.type
      [Expr.parameter(%{Tree.bare(output) | type: type}, nil, 0) | rest]
    end
  end

  # The rule is written in the differentiable factors, so it can be differentiated in turn.
  defp differentiable(block, native, a) do
    factors = List.to_tuple(native.(a))

    factors
    |> Kernel.custom_grad([a], fn cotangents ->
      cotangents = Enum.zip_with(Tuple.to_list(cotangents), Tuple.to_list(factors), &like/2)
      [rule(block, differentiable(block, native, a), cotangents)]
    end)
    |> Tuple.to_list()
  end

  # A pair of equal eigenvalues counts only if the result depends on their vectors.
  defp rule(%LinAlg.Eigh{}, [w, v], [dw, dv]) do
    overlaps = product(transpose(v), dv)
    gaps = Nx.subtract(Nx.new_axis(w, 1), Nx.new_axis(w, 2))
    diagonal = Nx.eye(v.shape, type: :u8)
    idle = Nx.logical_or(diagonal, Nx.logical_and(Nx.equal(gaps, 0), Nx.equal(overlaps, 0)))
    rotation = Nx.divide(overlaps, Nx.select(idle, 1, gaps))
    inner = Nx.select(diagonal, Nx.broadcast(Nx.new_axis(dw, 1), v.shape), rotation)
    v |> product(inner) |> product(transpose(v)) |> plus_transpose() |> Nx.divide(2)
  end

  defp rule(%LinAlg.QR{}, [q, r], [dq, dr]) do
    m = Nx.subtract(product(r, transpose(dr)), product(transpose(dq), q))
    b = Nx.add(dq, product(q, m |> half_diagonal() |> plus_transpose()))
    Nx.LinAlg.triangular_solve(transpose(r), b, left_side: false)
  end

  # The factor depends on the lower triangle alone.
  defp rule(%LinAlg.Cholesky{}, [l], [dl]) do
    inner = transpose(l) |> product(Nx.tril(dl)) |> half_diagonal()
    left = Nx.LinAlg.triangular_solve(transpose(l), inner, lower: false)
    Nx.LinAlg.triangular_solve(l, left, left_side: false) |> plus_transpose() |> half_diagonal()
  end

  # The lower triangle, with its diagonal halved.
  defp half_diagonal(a), do: Nx.tril(Nx.select(Nx.eye(a.shape, type: :u8), Nx.divide(a, 2), a))
  defp plus_transpose(a), do: Nx.add(a, transpose(a))
  defp transpose(a), do: Nx.transpose(a, axes: [0, 2, 1])
  defp product(a, b), do: Nx.dot(a, [2], [0], b, [1], [0])
end
