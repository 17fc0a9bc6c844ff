defmodule Rexla.Lowering.Block do
  @moduledoc false
  # The `Nx.Block`s that have a faster form than their default body. The results have the types and
  # shapes that the body would give.

  import Rexla.Value
  alias Nx.Block
  alias Nx.Block.LinAlg
  alias Rexla.Value

  @running %{
    Block.CumulativeSum => :sum,
    Block.CumulativeProduct => :product,
    Block.CumulativeMin => :reduce_min,
    Block.CumulativeMax => :reduce_max
  }
  @unique Map.keys(@running) ++
            [Block.TopK, Block.TakeAlongAxis] ++
            [LinAlg.Cholesky, LinAlg.LU, LinAlg.Solve, LinAlg.Determinant]
  @free_signs [LinAlg.QR, LinAlg.Eigh, LinAlg.SVD]

  @doc """
  Whether `lower/3` takes the block.

  Nx's gradient of a block traces the default body anew, and multiplies its factors with terms that
  come from the block's results. Where signs are free, both must come from the same algorithm.
  """
  @spec native?(struct(), boolean()) :: boolean()
  def native?(%module{}, differentiated?),
    do: module in @unique or (module in @free_signs and not differentiated?)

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

  defp factors(%LinAlg.QR{mode: mode}, a, [{_, q}, {_, r}]),
    do: several(:qr, [a], [complete: mode == :complete], [{a.type, q}, {a.type, r}])

  defp factors(%LinAlg.Eigh{}, a, _specs),
    do: several(:eigh, [a], [], [{Nx.Type.to_real(a.type), batched(a, [columns(a)])}, spec(a)])

  defp factors(%LinAlg.SVD{full_matrices?: full?}, a, [{_, u}, {_, s}, {_, vt}]) do
    specs = [{a.type, u}, {Nx.Type.to_real(a.type), s}, {a.type, vt}]
    several(:svd, [a], [complete: !!full?], specs)
  end

  # Row `i` of `l u` is row `rows[i]` of `a`, so column `i` of `p` has its one there.
  defp factors(%LinAlg.LU{}, a, _specs) do
    n = columns(a)
    [rows, l, u] = several(:lu, [a], [], [{{:s, 32}, batched(a, [n])}, spec(a), spec(a)])
    down = new(:iota, [], {{:s, 32}, {n, 1}})
    [new(:equal, [down, reshape(rows, batched(a, [1, n]))], {{:u, 8}, a.shape}), l, u]
  end

  defp working_type(type) when type in [f: 64, c: 64, c: 128], do: type
  defp working_type(_type), do: {:f, 32}

  defp columns(a), do: elem(a.shape, tuple_size(a.shape) - 1)

  defp batched(a, extents),
    do: List.to_tuple(Enum.drop(Tuple.to_list(a.shape), -2) ++ extents)
end
