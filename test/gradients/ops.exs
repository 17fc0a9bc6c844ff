defmodule Rexla.Gradients.Ops do
  @moduledoc false
  # Every op that Nx can differentiate, with random shapes and options from the `:rand` state.
  #
  # `draw/1` gives the arguments, a function of their list, and the options for a report. The function
  # stays smooth if its first argument moves by 0.1.

  import Rexla.Gradients.Differences, only: [random: 1, random: 3]
  alias Nx.Defn.Expr

  @anywhere ~w(abs asinh atan cos cosh erf erfc exp expm1 negate sigmoid sin sinh tanh real
               floor ceil round sign)a
  @below_one ~w(acos asin atanh erf_inv tan log1p)a
  @above_one ~w(acosh cbrt log log2 log10 rsqrt sqrt)a
  @binary ~w(add subtract multiply min max)a
  @positive ~w(divide pow atan2 remainder)a
  @reductions ~w(sum product mean reduce_max reduce_min logsumexp variance standard_deviation)a
  @cumulative ~w(cumulative_sum cumulative_product cumulative_min cumulative_max)a
  @windows ~w(window_sum window_mean window_max window_min)a
  @scatters ~w(window_scatter_max window_scatter_min)a
  @transforms ~w(fft ifft)a
  @others ~w(power select clip reshape squeeze transpose broadcast reverse tile pad reflect slice
             dynamic_slice put_slice concatenate stack take take_along_axis gather indexed_add
             indexed_put diagonal triangle diff sort top_k median weighted_mean covariance dot outer
             conv fft2 rfft irfft complex)a
  @linear_algebra ~w(cholesky lu qr eigh svd invert pinv determinant solve triangular_solve norm
                     matrix_power least_squares)a

  def all do
    @anywhere ++
      @below_one ++
      @above_one ++
      @binary ++
      @positive ++
      @reductions ++
      @cumulative ++
      @windows ++ @scatters ++ @transforms ++ @others ++ @linear_algebra
  end

  def draw(op) when op in @anywhere, do: call(op, [random(shape(0), -2.0, 2.0)])
  def draw(op) when op in @below_one, do: call(op, [random(shape(0), -0.7, 0.7)])
  def draw(op) when op in @above_one, do: call(op, [random(shape(0), 1.3, 3.0)])
  def draw(op) when op in @binary, do: call(op, Enum.map(broadcastable(2), &random/1))

  def draw(op) when op in @positive,
    do: call(op, Enum.map(broadcastable(2), &random(&1, 0.5, 3.0)))

  def draw(:power),
    do: call(:pow, [random(shape(0), 0.5, 2.0)], [Enum.random([-2, 0, 1, 2, 3, 0.5])])

  def draw(op) when op in @reductions do
    shape = shape(1, 2..4)
    axes = if flag(), do: [axes: some_axes(shape)], else: []
    call(op, [random(shape)], [[keep_axes: flag()] ++ axes])
  end

  def draw(op) when op in @cumulative do
    shape = shape(1, 1..6)
    call(op, [random(shape)], [[axis: axis(shape), reverse: flag()]])
  end

  def draw(op) when op in @windows do
    shape = shape(1, 3..5)
    {window, opts} = window(shape)

    if flag() do
      # The dilations can only be seen where the pool's value is used.
      opts = [{:window_dilations, each(shape, fn _ -> Enum.random(1..2) end)} | opts]
      {[random(shape)], &Nx.sin(apply(Nx, op, &1 ++ [window, opts])), [window, opts]}
    else
      call(op, [random(shape)], [window, opts])
    end
  end

  def draw(op) when op in @scatters do
    shape = shape(1, 3..4)
    {window, opts} = window(shape)
    source = Nx.window_max(random(shape), window, opts).shape
    call(op, [random(shape), random(source), random({})], [window, opts])
  end

  def draw(op) when op in @transforms do
    shape = shape(1, 2..5)
    opts = [axis: axis(shape)] ++ Enum.random([[], [length: Enum.random(2..6)]])
    {[random(shape), random(shape)], &parts(apply(Nx, op, [complex(&1), opts])), opts}
  end

  def draw(:fft2) do
    {shape, op} = {shape(2, 2..4), Enum.random([:fft2, :ifft2])}
    {[random(shape), random(shape)], &parts(apply(Nx, op, [complex(&1)])), op}
  end

  def draw(:rfft), do: {[random(shape(1, 2..5))], &parts(Nx.rfft(hd(&1))), []}

  def draw(:irfft) do
    shape = shape(1, 3..5)
    {[random(shape), random(shape)], &Nx.irfft(complex(&1)), []}
  end

  def draw(:complex) do
    shape = shape(0)
    op = Enum.random([:exp, :sin, :conjugate, :abs, :sqrt, :log])
    {[random(shape, 0.5, 1.5), random(shape)], &parts(apply(Nx, op, [complex(&1)])), op}
  end

  def draw(:select) do
    shape = shape(0)
    test = Nx.greater(random(shape), 0)
    args = [random(shape), random(narrowed(shape))]
    {args, fn [a, b] -> Nx.select(test, a, b) end, []}
  end

  def draw(:clip),
    do: call(:clip, [random(shape(0)), random({}, -0.7, -0.1), random({}, 0.1, 0.7)])

  def draw(:reshape) do
    shape = shape(0)

    call(:reshape, [random(shape)], [
      shape |> Tuple.to_list() |> Enum.shuffle() |> List.to_tuple()
    ])
  end

  def draw(:squeeze), do: call(:squeeze, [random(shape(1, 1..2))])

  def draw(:transpose) do
    shape = shape(1)
    call(:transpose, [random(shape)], [[axes: Enum.shuffle(Nx.axes(shape))]])
  end

  def draw(:broadcast) do
    shape = shape(1)
    axes = Enum.sort(some_axes(shape))
    from = List.to_tuple(for axis <- axes, do: Enum.random([1, elem(shape, axis)]))
    call(:broadcast, [random(from)], [shape, [axes: axes]])
  end

  def draw(:reverse) do
    shape = shape(1)
    call(:reverse, [random(shape)], [[axes: some_axes(shape)]])
  end

  def draw(:tile), do: call(:tile, [random(shape(1))], [each(shape(1), &min(&1, 2))])

  def draw(:pad) do
    shape = shape(1, 3..4)
    config = each(shape, fn _ -> {Enum.random(-1..2), Enum.random(-1..2), Enum.random(0..2)} end)
    call(:pad, [random(shape), random({})], [config])
  end

  def draw(:reflect) do
    shape = shape(1, 2..3)
    config = each(shape, fn _ -> {Enum.random(0..3), Enum.random(0..3)} end)
    call(:reflect, [random(shape)], [[padding_config: config]])
  end

  def draw(:slice) do
    shape = shape(1, 1..5)
    strides = each(shape, fn _ -> Enum.random(1..3) end)

    call(:slice, [random(shape)], [
      starts(shape),
      each(shape, &Enum.random(1..&1)),
      [strides: strides]
    ])
  end

  def draw(:dynamic_slice) do
    {[x], _, [starts, lengths, opts]} = draw(:slice)

    # With a stride, Nx's gradient clamps a start by another length than the slice does.
    starts =
      Enum.zip_with([starts, lengths, opts[:strides], Tuple.to_list(x.shape)], fn
        [start, _, 1, _] -> start
        [start, length, _, extent] -> min(start, extent - length)
      end)

    {[x], &Nx.slice(hd(&1), unknown(starts), lengths, opts), [starts, lengths, opts]}
  end

  def draw(:put_slice) do
    shape = shape(1)
    starts = starts(shape)
    args = [random(shape), random(List.to_tuple(each(shape, &Enum.random(1..&1))))]
    {args, fn [x, part] -> Nx.put_slice(x, unknown(starts), part) end, starts}
  end

  def draw(:concatenate) do
    shape = shape(1)
    axis = axis(shape)
    args = for _ <- 1..Enum.random(1..3), do: random(put_elem(shape, axis, Enum.random(1..3)))
    {args, &Nx.concatenate(&1 ++ [hd(&1)], axis: axis), axis}
  end

  def draw(:stack) do
    shape = shape(0)
    axis = Enum.random(0..tuple_size(shape))
    {[random(shape), random(shape)], &Nx.stack(&1 ++ [hd(&1)], axis: axis), axis}
  end

  def draw(:take) do
    shape = shape(1)
    axis = axis(shape)
    call(:take, [random(shape)], [indices(shape(0, 1..3), [elem(shape, axis)]), [axis: axis]])
  end

  def draw(:take_along_axis) do
    shape = shape(1)
    axis = axis(shape)
    at = indices(put_elem(shape, axis, Enum.random(1..4)), [elem(shape, axis)])
    call(:take_along_axis, [random(shape)], [at, [axis: axis]])
  end

  def draw(:gather) do
    shape = shape(1)
    axes = Enum.sort(some_axes(shape))
    leading = shape(0, 1..3)
    at = Tuple.insert_at(leading, tuple_size(leading), length(axes))
    call(:gather, [random(shape)], [indices(at, Enum.map(axes, &elem(shape, &1))), [axes: axes]])
  end

  def draw(op) when op in [:indexed_add, :indexed_put] do
    shape = shape(1)
    axes = Enum.sort(some_axes(shape))

    rows =
      Nx.to_list(indices({Enum.random(1..4), length(axes)}, Enum.map(axes, &elem(shape, &1))))

    # Nor does it say which of several puts at one place wins.
    rows = if op == :indexed_put, do: Enum.uniq(rows), else: rows
    {count, at} = {length(rows), Rexla.Case.plain(rows, :s32)}
    updates = List.to_tuple([count | Enum.map(Nx.axes(shape) -- axes, &elem(shape, &1))])
    fun = fn [x, updates] -> apply(Nx, op, [x, at, updates, [axes: axes]]) end
    {[random(shape), random(updates)], fun, [at, axes]}
  end

  def draw(:diagonal) do
    opts = [offset: Enum.random(-1..1)]
    {[random({3, 4})], &Nx.make_diagonal(Nx.take_diagonal(hd(&1), opts), opts), opts}
  end

  def draw(:triangle),
    do: call(Enum.random([:tril, :triu]), [random(shape(2))], [[k: Enum.random(-1..1)]])

  def draw(:diff) do
    shape = shape(1, 3..4)
    call(:diff, [random(shape)], [[axis: axis(shape), order: Enum.random(1..2)]])
  end

  def draw(:sort) do
    shape = shape(1)
    opts = [axis: axis(shape), direction: Enum.random([:asc, :desc]), stable: flag()]
    call(:sort, [random(shape)], [opts])
  end

  def draw(:top_k) do
    k = Enum.random(1..3)
    {[random(shape(1, 3..4))], &elem(Nx.top_k(hd(&1), k: k), 0), k}
  end

  def draw(:median) do
    shape = shape(1)
    call(:median, [random(shape)], [Enum.random([[], [axis: axis(shape), keep_axis: flag()]])])
  end

  def draw(:weighted_mean) do
    shape = shape(1)
    call(:weighted_mean, [random(shape), random(shape, 0.5, 2.0)], [[axes: [axis(shape)]]])
  end

  def draw(:covariance),
    do: call(:covariance, [random(shape(2, 2..4))], [[ddof: Enum.random(0..1)]])

  def draw(:outer), do: call(:outer, [random(shape(0, 1..3)), random(shape(0, 1..3))])

  def draw(:dot) do
    [batch, summed, left, right] =
      for kind <- 1..4, do: for(n <- 1..Enum.random(0..2)//1, do: {kind, n, Enum.random(1..3)})

    [a, b] = for free <- [left, right], do: batch ++ Enum.shuffle(summed ++ free)
    places = fn axes, order -> for axis <- axes, do: Enum.find_index(order, &(&1 == axis)) end
    axes = for order <- [a, b], do: [places.(summed, order), places.(batch, order)]
    args = for order <- [a, b], do: random(List.to_tuple(Enum.map(order, &elem(&1, 2))))
    {args, fn [x, y] -> apply(Nx, :dot, [x | hd(axes)] ++ [y | List.last(axes)]) end, axes}
  end

  def draw(:conv) do
    space = List.to_tuple(for _ <- 1..Enum.random(1..2), do: Enum.random(3..5))
    {features, batches} = Enum.random([{1, 1}, {1, 1}, {2, 1}, {1, 2}])
    [batch, inputs, outputs] = for _ <- 1..3, do: Enum.random(1..2)
    {window, opts} = window(space)
    steps = fn -> each(space, fn _ -> Enum.random(1..2) end) end

    order = fn ->
      Enum.random([& &1, &Enum.shuffle/1]).(Enum.to_list(0..(tuple_size(space) + 1)))
    end

    dilation = Enum.random([:input_dilation, :kernel_dilation])

    opts =
      opts ++
        [{dilation, steps.()}, feature_group_size: features, batch_group_size: batches] ++
        [input_permutation: order.(), kernel_permutation: order.(), output_permutation: order.()]

    laid_out = fn extents, order ->
      order
      |> Enum.zip(extents)
      |> Enum.sort()
      |> Enum.map(&elem(&1, 1))
      |> List.to_tuple()
      |> random()
    end

    input = [batch * batches, inputs * features | Tuple.to_list(space)]
    kernel = [outputs * features * batches, inputs | Tuple.to_list(window)]

    args = [
      laid_out.(input, opts[:input_permutation]),
      laid_out.(kernel, opts[:kernel_permutation])
    ]

    call(:conv, args, [opts])
  end

  def draw(op) when op in [:invert, :determinant, :lu], do: linear(op, [matrix(:square)])
  def draw(:pinv), do: linear(:pinv, [matrix(:any)])
  def draw(:qr), do: linear(:qr, [matrix(:any)])
  def draw(:svd), do: linear(:svd, [matrix(:any)], [[full_matrices?: false]])
  def draw(:matrix_power), do: linear(:matrix_power, [matrix(:square)], [Enum.random(-2..3)])

  def draw(op) when op in [:cholesky, :eigh] do
    {args, fun, opts} = linear(op, [matrix(:square)])
    {args, fn [a] -> fun.([Nx.add(a, Nx.LinAlg.adjoint(a))]) end, opts}
  end

  def draw(:solve) do
    a = matrix(:square)
    linear(:solve, [a, right_side(a, true)])
  end

  def draw(:least_squares) do
    a = Nx.add(random({4, 2}, -0.2, 0.2), Nx.eye({4, 2}))
    linear(:least_squares, [a, right_side(a, true)])
  end

  def draw(:triangular_solve) do
    a = matrix(:square)
    opts = [lower: flag(), left_side: flag(), transform_a: Enum.random([:none, :transpose])]
    triangle = if opts[:lower], do: &Nx.tril/1, else: &Nx.triu/1
    fun = fn [a, b] -> Nx.LinAlg.triangular_solve(triangle.(a), b, opts) end
    {[a, right_side(a, opts[:left_side])], fun, opts}
  end

  def draw(:norm) do
    {shape, orders} =
      Enum.random([
        {{4}, [nil, 1, 2, 3, :inf, :neg_inf]},
        {{3, 2}, [:frobenius, :nuclear, 1, -1, 2, :inf]}
      ])

    linear(:norm, [random(shape)], [[ord: Enum.random(orders)]])
  end

  defp call(op, args, rest \\ []) do
    traced = for arg <- rest, do: if(is_struct(arg), do: Expr.tensor(arg), else: arg)
    {args, &apply(Nx, op, &1 ++ traced), rest}
  end

  defp linear(op, args, rest \\ []), do: {args, &apply(Nx.LinAlg, op, &1 ++ rest), rest}

  defp flag, do: Enum.random([true, false])
  defp each(shape, fun), do: shape |> Tuple.to_list() |> Enum.map(fun)
  defp axis(shape), do: Enum.random(Nx.axes(shape))
  defp some_axes(shape), do: Enum.take_random(Nx.axes(shape), Enum.random(1..tuple_size(shape)))

  defp shape(least_rank, extents \\ 1..4),
    do: List.to_tuple(for _ <- 1..Enum.random(least_rank..3)//1, do: Enum.random(extents))

  defp broadcastable(count) do
    shape = shape(0)
    for _ <- 1..count, do: narrowed(shape)
  end

  defp narrowed(shape) do
    extents = each(shape, &Enum.random([&1, &1, 1]))
    extents |> Enum.drop(Enum.random([0, 0, 1, 2])) |> List.to_tuple()
  end

  defp window(shape) do
    window = each(shape, fn _ -> Enum.random(1..2) end)
    edges = for size <- window, do: {Enum.random(0..(size - 1)), Enum.random(0..(size - 1))}
    strides = each(shape, fn _ -> Enum.random(1..3) end)
    {List.to_tuple(window), [strides: strides, padding: Enum.random([:valid, :same, edges])]}
  end

  # A start is often out of range, and is then clamped.
  defp starts(shape), do: each(shape, &Enum.random(0..&1))

  # Indices often repeat. Nx defines no result for one that is out of range.
  defp indices(shape, extents) do
    extents
    |> Stream.cycle()
    |> Enum.take(Tuple.product(shape))
    |> Enum.map(&Enum.random(0..(&1 - 1)))
    |> Rexla.Case.plain(:s32)
    |> Nx.reshape(shape)
  end

  # Integers that Nx cannot fold.
  defp unknown(integers), do: for(integer <- integers, do: Nx.add(Nx.sum(Nx.iota({1})), integer))

  defp complex([re, im]), do: Nx.complex(re, im)

  # Nx gives `imag` no gradient.
  defp parts(z), do: Nx.stack([Nx.real(z), Nx.real(Nx.multiply(z, Complex.new(0, -1)))])

  # Its singular values and eigenvalues are positive and well apart.
  defp matrix(kind) do
    rows = Enum.random(1..4)
    columns = if kind == :square, do: rows, else: Enum.random(1..4)
    diagonal = Nx.multiply(Nx.eye({rows, columns}), Nx.add(Nx.iota({rows, 1}), 2))
    shape = List.to_tuple(Enum.random([[], [], [2]]) ++ [rows, columns])
    Nx.add(random(shape, -0.2, 0.2), diagonal)
  end

  defp right_side(a, left?) do
    {batch, [rows, _]} = a.shape |> Tuple.to_list() |> Enum.split(-2)

    random(
      List.to_tuple(batch ++ Enum.random([[rows], if(left?, do: [rows, 2], else: [2, rows])]))
    )
  end
end
