defmodule Bench.Cliffs.Steps do
  @moduledoc """
  Nx's ops with random options, and the useful work of each.

  A step is a `:call`, `{module, function, arguments}`, in which `:x` stands for the value so far and
  an `Input` for a new operand. Its work is counted in operations on one `f32` lane, a multiply-add
  being one: `:per_input` and `:per_output` for each element. `:scattered`
  counts the accesses that no vector can make. With `selects: true` it reads no more than it returns.
  """

  import Bench.Cliffs.Draw
  alias Bench.Cliffs.Input

  @type t :: %{required(:call) => {module(), atom(), list()}, optional(atom()) => term()}

  # Guessed from the lengths of the usual vector code: a reduction of the range and a polynomial.
  @unary [negate: 1, abs: 1, sign: 3, floor: 1, round: 3, is_nan: 1, sqrt: 6, rsqrt: 12] ++
           [exp: 15, expm1: 20, log: 20, log1p: 25, tanh: 25, sigmoid: 22, erf: 25, erfc: 40] ++
           [sin: 25, cos: 25, tan: 35, asin: 30, atan: 30, sinh: 30, asinh: 45, atanh: 35] ++
           [cbrt: 35, erf_inv: 45, population_count: 1, count_leading_zeros: 1]

  @binary [add: 1, subtract: 1, multiply: 1, max: 1, less: 1, equal: 1, logical_and: 1] ++
            [bitwise_xor: 1, right_shift: 1, divide: 6, quotient: 20, remainder: 20] ++
            [pow: 50, atan2: 45]

  @reductions [sum: 1, mean: 1, product: 1, reduce_max: 1, reduce_min: 1, all: 1, any: 1] ++
                [variance: 3, logsumexp: 18]

  @kinds [unary: 10, binary: 10, select: 2, clip: 1, as_type: 3, reduction: 10, search: 3] ++
           [reduce: 1, cumulative: 4, window: 4, transpose: 6, reshape: 2, reverse: 2, pad: 3] ++
           [broadcast: 2, tile: 1, slice: 4, put_slice: 2, concatenate: 3, stack: 1, diff: 1] ++
           [take: 3, take_along_axis: 2, gather: 2, scatter: 4, triangle: 1, sort: 3, top_k: 1] ++
           [median: 1, dot: 8, conv: 4, fft: 2, linear_algebra: 4, random: 1]

  @doc "A kind of step. Those that need an operand of their own only come `first?`."
  @spec kind(boolean()) :: atom()
  def kind(first?),
    do: weighted(if first?, do: @kinds, else: Keyword.drop(@kinds, [:linear_algebra, :random]))

  @doc "A first operand of about `size` elements for that kind."
  @spec operand(atom(), pos_integer()) :: Input.t()
  def operand(:linear_algebra, size) do
    n = magnitude(1, ceil(:math.sqrt(size / 8)))
    batch = if chance(0.5), do: [max(div(size, 8 * n * n), 1)], else: []
    Input.new(List.to_tuple(batch ++ [n, n]), {:f, Enum.random([32, 32, 64])}, :definite)
  end

  def operand(:conv, size), do: Input.new(shape(size, Enum.random([3, 4, 4, 4, 5])), type())
  def operand(_kind, size), do: Input.new(shape(size), type())

  @doc "A step of that kind on the template `x`, or `nil`. Nx may still refuse it."
  @spec draw(atom(), Nx.Tensor.t()) :: t() | nil
  def draw(:unary, _x) do
    {op, cost} = Enum.random(@unary)
    nx(op, [:x], per_output: cost)
  end

  def draw(:binary, x) do
    {op, cost} = Enum.random(@binary)
    other = Input.new(operand_shape(x), if(chance(0.15), do: type(), else: x.type))
    nx(op, Enum.shuffle([:x, other]), per_output: cost)
  end

  def draw(:select, x) do
    flags = Input.new(x.shape, {:u, 8}, {:below, 2})
    nx(:select, [flags, :x, Input.new(operand_shape(x), x.type)], per_output: 2)
  end

  def draw(:clip, _x), do: nx(:clip, [:x, 0, 1], per_output: 2)
  def draw(:as_type, _x), do: nx(:as_type, [:x, type()], per_output: 1)
  def draw(_kind, %{shape: {}}), do: nil

  def draw(:reduction, x) do
    {op, cost} = Enum.random(@reductions)
    nx(op, [:x, [axes: axes(x), keep_axes: chance(0.3)]], per_input: cost)
  end

  def draw(:search, x) do
    opts = if chance(0.2), do: [], else: [axis: axis(x), tie_break: Enum.random([:low, :high])]
    nx(Enum.random([:argmax, :argmin]), [:x, opts], per_input: 3)
  end

  def draw(:reduce, x),
    do: nx(:reduce, [:x, 0, [axes: axes(x)], Enum.random([&Nx.add/2, &Nx.max/2])], per_input: 1)

  # A scan within a vector of 16 takes four shuffles and four operations.
  def draw(:cumulative, x) do
    op = weighted(cumulative_sum: 3, cumulative_product: 1, cumulative_max: 1, cumulative_min: 1)
    op = if Nx.Type.complex?(x.type), do: :cumulative_sum, else: op
    nx(op, [:x, [axis: axis(x), reverse: chance(0.3)]], per_input: 8)
  end

  def draw(:window, x) do
    pooled = Enum.take_random(Nx.axes(x), Enum.random(1..2))
    sizes = each(x, &if(&1 in pooled, do: magnitude(1, min(&2, 32)), else: 1))
    strides = Enum.random([each(x, fn _, _ -> 1 end), sizes, Enum.map(sizes, &min(&1, 2))])
    args = [:x, List.to_tuple(sizes), [strides: strides, padding: Enum.random([:valid, :same])]]

    nx(Enum.random([:window_sum, :window_mean, :window_max]), args,
      per_output: Enum.product(sizes)
    )
  end

  def draw(:transpose, x), do: nx(:transpose, [:x, [axes: Enum.shuffle(Nx.axes(x))]])
  def draw(:reverse, x), do: nx(:reverse, [:x, [axes: axes(x)]])

  def draw(:reshape, x),
    do: nx(:reshape, [:x, x.shape |> Tuple.to_list() |> Enum.shuffle() |> List.to_tuple()])

  def draw(:pad, x) do
    padded = axes(x)
    edges = fn -> {Enum.random(-1..3), Enum.random(0..3), Enum.random([0, 0, 0, 1])} end
    nx(:pad, [:x, 0, each(x, fn axis, _ -> if axis in padded, do: edges.(), else: {0, 0, 0} end)])
  end

  def draw(:broadcast, x) do
    new = Enum.random(0..Nx.rank(x))
    axes = List.delete(Enum.to_list(0..Nx.rank(x)), new)
    nx(:broadcast, [:x, Tuple.insert_at(x.shape, new, magnitude(2, 32)), [axes: axes]])
  end

  def draw(:tile, x), do: nx(:tile, [:x, each(x, fn _, _ -> Enum.random([1, 1, 2, 3]) end)])

  def draw(:slice, x) do
    {starts, lengths} = part(x)
    strides = for _ <- lengths, do: Enum.random([1, 1, 1, 2, 3])
    nx(:slice, [:x, starts, lengths, [strides: strides]], selects: true)
  end

  def draw(:put_slice, x) do
    {starts, lengths} = part(x)
    nx(:put_slice, [:x, starts, Input.new(List.to_tuple(lengths), x.type)])
  end

  def draw(:concatenate, x) do
    axis = axis(x)
    other = fn -> put_elem(x.shape, axis, magnitude(1, elem(x.shape, axis))) end
    others = for _ <- 1..magnitude(1, 12), do: Input.new(other.(), x.type)
    nx(:concatenate, [[:x | others], [axis: axis]])
  end

  def draw(:stack, x) do
    others = List.duplicate(Input.new(x.shape, x.type), magnitude(1, 8))
    nx(:stack, [[:x | others], [axis: Enum.random(0..Nx.rank(x))]])
  end

  def draw(:diff, x), do: nx(:diff, [:x, [axis: axis(x)]], per_output: 1)
  def draw(:triangle, _x), do: nx(Enum.random([:tril, :triu]), [:x], per_output: 2)

  def draw(:take, x) do
    axis = axis(x)
    n = elem(x.shape, axis)
    count = magnitude(max(div(n, 16), 1), 2 * n)
    rows = count * Enum.product(Enum.take(Tuple.to_list(x.shape), axis))
    nx(:take, [:x, indices({count}, n), [axis: axis]], selects: true, scattered: rows)
  end

  def draw(:take_along_axis, x) do
    axis = axis(x)
    shape = put_elem(x.shape, axis, magnitude(1, elem(x.shape, axis)))
    args = [:x, indices(shape, elem(x.shape, axis)), [axis: axis]]
    nx(:take_along_axis, args, selects: true, scattered: Tuple.product(shape))
  end

  def draw(:gather, x) do
    {at, axes, _updates, rows} = places(x)
    nx(:gather, [:x, at, [axes: axes]], selects: true, scattered: rows)
  end

  def draw(:scatter, x) do
    {at, axes, updates, rows} = places(x)
    args = [:x, at, Input.new(updates, x.type), [axes: axes]]
    nx(Enum.random([:indexed_add, :indexed_put]), args, scattered: 2 * rows)
  end

  # A vectorized quicksort takes about eight operations for a comparison, and twice that with indices.
  def draw(:sort, x) do
    {axis, {op, cost}} = {axis(x), Enum.random(sort: 8, argsort: 16)}
    opts = [axis: axis, direction: Enum.random([:asc, :desc]), stable: chance(0.5)]
    nx(op, [:x, opts], per_input: cost * :math.log2(elem(x.shape, axis)))
  end

  def draw(:top_k, x) do
    k = magnitude(1, min(Nx.axis_size(x, -1), 256))
    nx(:top_k, [:x, [k: k]], per_input: 2, per_output: 16 * :math.log2(Nx.axis_size(x, -1)))
  end

  # Nx defines it by a sort.
  def draw(:median, x) do
    axis = axis(x)
    nx(:median, [:x, [axis: axis]], per_input: 8 * :math.log2(elem(x.shape, axis)))
  end

  def draw(:dot, x) do
    {batch, rest} = Enum.split(Nx.axes(x), min(Enum.random([0, 0, 1, 2]), Nx.rank(x) - 1))
    summed = Enum.take_random(rest, Enum.random([1, 1, 1, 2]))
    columns = if chance(0.2), do: [], else: [{nil, magnitude(1, 512)}]
    own = Enum.shuffle(columns ++ for(axis <- summed, do: {axis, elem(x.shape, axis)}))
    shape = List.to_tuple(extents(x, batch) ++ Enum.map(own, &elem(&1, 1)))
    right = for axis <- summed, do: length(batch) + Enum.find_index(own, &(elem(&1, 0) == axis))
    args = [:x, summed, batch, Input.new(shape, x.type), right, batch]
    nx(:dot, args, per_output: Enum.product(extents(x, summed)))
  end

  def draw(:conv, x) when tuple_size(x.shape) in 3..5 do
    last = Nx.rank(x) - 1
    order = Enum.random([Nx.axes(x), [0, last | Enum.to_list(1..(last - 1))]])
    [_batch, channels | sides] = extents(x, order)
    groups = Enum.random([1, 1, 1, channels])
    outputs = if groups == 1, do: magnitude(1, 128), else: groups * Enum.random(1..2)
    taps = [div(channels, groups) | Enum.map(sides, &min(&1, Enum.random([1, 2, 3, 3, 5, 7])))]

    opts =
      [strides: Enum.random([1, 1, 2, 3]), padding: Enum.random([:valid, :same])] ++
        [kernel_dilation: Enum.random([1, 1, 1, 2]), feature_group_size: groups] ++
        [input_permutation: order, output_permutation: order]

    filters = Input.new(List.to_tuple([outputs | taps]), x.type)
    nx(:conv, [:x, filters, opts], per_output: Enum.product(taps))
  end

  def draw(:conv, _x), do: nil

  # The usual 5 n log n flops, which a complex type's factor of four is part of. Bluestein's
  # algorithm makes any other length of two transforms that are at least twice as long.
  def draw(:fft, x) do
    axis = axis(x)
    n = elem(x.shape, axis)
    smooth? = rem(210 ** 32, n) == 0
    cost = if smooth?, do: 0.625 * :math.log2(n), else: 2.5 * :math.log2(2 * n)
    nx(Enum.random([:fft, :ifft]), [:x, [axis: axis]], per_output: cost)
  end

  # The flops in units of n³ are those of Golub and Van Loan's algorithms, with the vectors. Each
  # element is a scalar at some point too: a multiplier, or part of a rotation, which costs more.
  def draw(:linear_algebra, x) do
    n = Nx.axis_size(x, -1)
    columns = magnitude(1, 2 * n)
    sides = Input.new(put_elem(x.shape, Nx.rank(x) - 1, columns), x.type)

    {op, args, flops, scalars} =
      Enum.random([
        {:cholesky, [:x], 1 / 3, 1},
        {:lu, [:x], 2 / 3, 1},
        {:determinant, [:x], 2 / 3, 1},
        {:invert, [:x], 2, 2},
        {:solve, [:x, sides], 2 / 3 + 2 * columns / n, 2},
        {:triangular_solve, [:x, sides, [lower: chance(0.5)]], columns / n, 1},
        {:qr, [:x], 8 / 3, 2},
        {:eigh, [:x], 9, 30},
        {:svd, [:x], 21, 60}
      ])

    %{call: {Nx.LinAlg, op, args}, per_input: flops * n / 2, scattered: scalars * Nx.size(x)}
  end

  # Threefry's twenty rounds of three operations give two numbers.
  def draw(:random, x) do
    key = Input.new({2}, {:u, 32})
    {op, cost} = Enum.random(uniform_split: 45, normal_split: 90, randint_split: 130)
    %{call: {Nx.Random, op, [key, 0, 9, [shape: x.shape, type: x.type]]}, per_output: cost}
  end

  defp nx(op, args, work \\ []), do: Map.new([{:call, {Nx, op, args}} | work])

  defp each(x, fun), do: for(axis <- Nx.axes(x), do: fun.(axis, elem(x.shape, axis)))
  defp extents(x, axes), do: Enum.map(axes, &elem(x.shape, &1))
  defp indices(shape, n), do: Input.new(shape, {:s, Enum.random([32, 32, 64])}, {:below, n})

  defp part(x) do
    {cut, dynamic?} = {axes(x), chance(0.3)}

    x
    |> each(fn axis, n ->
      length = if axis in cut, do: Enum.random(1..n), else: n
      known? = not dynamic? or length == n
      {if(known?, do: Enum.random(0..(n - length)), else: indices({}, n - length + 1)), length}
    end)
    |> Enum.unzip()
  end

  # Indices into some axes, the shape of what they pick, and how many contiguous rows that is.
  defp places(x) do
    axes = axes(x)
    {chosen, rest} = {extents(x, axes), Nx.axes(x) -- axes}
    count = magnitude(max(div(Enum.product(chosen), 16), 1), 2 * Enum.product(chosen))
    rows = count * Enum.product(extents(x, Enum.filter(rest, &(&1 < List.last(axes)))))
    at = indices({count, length(axes)}, Enum.min(chosen))
    {at, axes, List.to_tuple([count | extents(x, rest)]), rows}
  end
end
