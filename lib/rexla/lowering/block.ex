defmodule Rexla.Lowering.Block do
  @moduledoc false
  # The `Nx.Block`s that have a faster form than their default body. The results have the types and
  # shapes that the body would give.

  import Rexla.Value
  alias Nx.Block
  alias Nx.Block.LinAlg
  alias Rexla.Value

  defmodule UnflushedSVD do
    @moduledoc false
    # The thin SVD, with the singular values that are only rounding errors left as they are.
    defstruct []
  end

  @running %{
    Block.CumulativeSum => :sum,
    Block.CumulativeProduct => :product,
    Block.CumulativeMin => :reduce_min,
    Block.CumulativeMax => :reduce_max
  }
  @native Map.keys(@running) ++
            [Block.TopK, Block.TakeAlongAxis] ++
            [LinAlg.Cholesky, LinAlg.LU, LinAlg.Solve, LinAlg.Determinant] ++
            [LinAlg.QR, LinAlg.Eigh, LinAlg.SVD, UnflushedSVD]

  @doc "Whether `lower/3` takes the block."
  @spec native?(struct()) :: boolean()
  def native?(%module{}), do: module in @native

  @doc "The block for a gradient's factors. Nx's rule divides by the singular values."
  @spec unflushed(struct()) :: struct()
  def unflushed(%LinAlg.SVD{full_matrices?: false}), do: %UnflushedSVD{}
  def unflushed(block), do: block

  @doc "The type in which linear algebra takes an operand."
  @spec working_type(Nx.Type.t()) :: Nx.Type.t()
  def working_type(type) when type in [f: 64, c: 64, c: 128], do: type
  def working_type(_type), do: {:f, 32}

  @spec lower(struct(), [Value.t()], [Value.spec()]) :: [Value.t()]
  def lower(block, args, specs) do
    Enum.zip_with(results(block, args, specs), specs, fn result, {type, shape} ->
      result |> convert(type) |> reshape(shape)
    end)
  end

  defp results(%module{axis: axis, reverse: reverse}, [a], [{type, _}])
       when is_map_key(@running, module) do
    attributes = [op: @running[module], axis: axis, reverse: !!reverse]
    [new(:cumulative, [convert(a, type)], attributes, {type, a.shape})]
  end

  defp results(%Block.TopK{k: k}, [a], [values, indices]) do
    attributes = [descending: true, count: k]
    [new(:sort, [a], attributes, values), new(:argsort, [a], attributes, indices)]
  end

  # The default body joins the indices with signed ones, where a large `u64` would turn negative.
  defp results(%Block.TakeAlongAxis{axis: axis}, [a, indices], [out]),
    do: [new(:take_along_axis, [a, indices], [axis: axis], out)]

  defp results(%LinAlg.Solve{}, [a, b], [{type, _}]) do
    type = working_type(type)
    [new(:solve, [convert(a, type), convert(b, type)], {type, b.shape})]
  end

  defp results(block, [a], specs), do: factors(block, convert(a, working_type(a.type)), specs)

  defp factors(%LinAlg.Determinant{}, a, _specs),
    do: [new(:determinant, [a], {a.type, batched(a, [])})]

  defp factors(%LinAlg.Cholesky{}, a, _specs), do: [new(:cholesky, [a], spec(a))]

  defp factors(%LinAlg.QR{mode: mode}, a, [{_, q}, {_, r}]) do
    complete? = mode == :complete and rows(a) > columns(a)
    several(:qr, [a], [complete: complete?], [{a.type, q}, {a.type, r}])
  end

  defp factors(%LinAlg.Eigh{}, a, _specs),
    do: several(:eigh, [a], [], [{Nx.Type.to_real(a.type), batched(a, [columns(a)])}, spec(a)])

  # `Nx.LinAlg.pinv/2` inverts each value of the thin form that is over a fixed bound, and counts on
  # that form to drop those that are only rounding errors.
  defp factors(%LinAlg.SVD{full_matrices?: full?}, a, specs) do
    [u, s, vt] = svd(a, !!full?, specs)
    [u, if(full?, do: s, else: flush(s, a)), vt]
  end

  defp factors(%UnflushedSVD{}, a, specs), do: svd(a, false, specs)

  # Row `i` of `l u` is row `rows[i]` of `a`, so column `i` of `p` has its one there.
  defp factors(%LinAlg.LU{}, a, _specs) do
    n = columns(a)
    [rows, l, u] = several(:lu, [a], [], [{{:s, 32}, batched(a, [n])}, spec(a), spec(a)])
    down = new(:iota, [], {{:s, 32}, {n, 1}})
    [new(:equal, [down, reshape(rows, batched(a, [1, n]))], {{:u, 8}, a.shape}), l, u]
  end

  # For a square matrix both modes are one statement, which a gradient's factors then share.
  defp svd(a, full?, [{_, u}, {_, s}, {_, vt}]) do
    specs = [{a.type, u}, {Nx.Type.to_real(a.type), s}, {a.type, vt}]
    several(:svd, [a], [complete: full? and rows(a) != columns(a)], specs)
  end

  # The first bound is for the rounding of the operand, and the second for that of long sums.
  defp flush(%{type: type, shape: shape} = s, a) do
    [short, long] = Enum.sort([rows(a), columns(a)])
    epsilon = if type == {:f, 64}, do: 2 ** -52, else: 2 ** -23
    ratio = constant(max(short * epsilon, 2 * long * 2 ** -52), {type, {}})
    largest = new(:slice, [s], {type, batched(a, [1])})
    noise = new(:multiply, [largest, ratio], spec(largest))
    new(:select, [new(:less, [s, noise], {{:u, 8}, shape}), constant(0, {type, {}}), s], spec(s))
  end

  defp rows(a), do: elem(a.shape, tuple_size(a.shape) - 2)
  defp columns(a), do: elem(a.shape, tuple_size(a.shape) - 1)

  defp batched(a, extents),
    do: List.to_tuple(Enum.drop(Tuple.to_list(a.shape), -2) ++ extents)
end
