defmodule Rexla.Fuzz.Ops do
  @moduledoc false
  # The functions that programs are made of, and random arguments for each. Arguments need only be
  # plausible: the generator drops what Nx refuses.

  import Rexla.Fuzz.Draw
  alias Rexla.Fuzz.Numbers

  @unary ~w(negate abs sign floor ceil round real imag conjugate is_nan is_infinity logical_not
            bitwise_not population_count count_leading_zeros)a
  @functions ~w(sqrt rsqrt cbrt exp expm1 log log1p sigmoid sin cos tan asin acos atan sinh cosh
                tanh asinh acosh atanh erf erfc)a
  @binary ~w(add subtract multiply divide remainder quotient pow atan2 min max bitwise_and
             bitwise_or bitwise_xor left_shift right_shift equal not_equal less less_equal greater
             greater_equal logical_and logical_or logical_xor)a
  @reductions ~w(sum product reduce_max reduce_min all any)a
  @running ~w(cumulative_sum cumulative_product cumulative_max cumulative_min)a
  @windows ~w(window_sum window_product window_max window_min)a
  @others ~w(as_type bitcast select clip reshape transpose reverse broadcast tile pad slice put_slice
             concatenate stack take take_along_axis gather indexed_add indexed_put argmax argmin
             sort argsort reduce window_reduce window_scatter_max window_scatter_min dot conv fft
             ifft solve triangular_solve vectorize devectorize)a

  @spec all() :: [atom()]
  def all, do: @unary ++ @functions ++ @binary ++ @reductions ++ @running ++ @windows ++ @others

  @doc "Ops with the most arguments to get wrong come up the most."
  @spec random() :: atom()
  def random, do: Enum.random(if flag(), do: all(), else: [:dot, :conv, :as_type | @others])

  @spec functions() :: [atom()]
  def functions, do: @functions

  @spec elementwise?(atom()) :: boolean()
  def elementwise?(op), do: op in (@unary ++ @functions ++ @binary ++ [:as_type, :select, :clip])

  @spec module(atom()) :: module()
  def module(op), do: if(op in [:solve, :triangular_solve], do: Nx.LinAlg, else: Nx)

  @doc """
  Arguments for `op` on `a`, or `nil`. Both `a` and the `pool` are earlier values, and any other
  tensor in the result is a new input.
  """
  @spec args(atom(), Rexla.Value.tensor(), [Rexla.Value.tensor()]) :: [term()] | nil
  def args(op, a, _pool) when op in @unary or op in @functions do
    # The imaginary part of a real is a constant, and Nx folds constants on the reference.
    if op != :imag or Nx.Type.complex?(a.type), do: [a]
  end

  # Nx reassociates sums and products that have a constant, which changes how they round and wrap.
  def args(op, a, pool) when op in @binary do
    number? = op not in [:add, :multiply] and one_in(5)
    Enum.shuffle([a, if(number?, do: Enum.random([2, 3, -1, 0.5, 300]), else: partner(a, pool))])
  end

  def args(:as_type, a, _pool), do: [a, type()]
  def args(:select, a, pool), do: [a, partner(a, pool), partner(a, pool)]
  def args(:clip, a, _pool), do: [a, scalar(a), scalar(a)]

  # The bits of a NaN are not specified, so only integers are taken apart.
  def args(:bitcast, %{type: {kind, bits}} = a, _pool) when kind in [:s, :u],
    do: [a, Numbers.types() |> Enum.filter(&(elem(&1, 1) == bits)) |> Enum.random()]

  def args(:reshape, a, _pool),
    do: [a, List.to_tuple(Enum.shuffle(Enum.random([[1 | extents(a)], [Nx.size(a)]])))]

  def args(:broadcast, a, _pool) do
    at = Enum.random(0..Nx.rank(a))
    shape = a |> each(&max(&1, Enum.random(1..2))) |> List.insert_at(at, 3)
    [a, List.to_tuple(shape), [axes: List.delete(Enum.to_list(0..Nx.rank(a)), at)]]
  end

  def args(:stack, a, _pool),
    do: [[a, like(a, extents(a)), a], [axis: Enum.random(0..Nx.rank(a))]]

  def args(:devectorize, %{vectorized_axes: [_ | _]} = a, _pool), do: [a, [keep_names: false]]

  # With no axis left to reduce, Nx casts to u8 instead of testing for zero.
  def args(op, %{shape: {}}, _pool) when op in [:all, :any], do: nil
  def args(op, a, _pool) when op in @reductions, do: [a, reduction(a)]
  def args(:reduce, a, _pool), do: [a, tensor([], a.type), reduction(a), combiner(a)]
  def args(_op, %{shape: {}}, _pool), do: nil
  def args(op, a, _pool), do: along(op, a, Enum.random(Nx.axes(a)))

  defp along(:vectorize, a, _axis), do: [a, :"v#{Nx.axis_size(a, 0)}"]
  defp along(:transpose, a, _axis), do: [a, [axes: Enum.shuffle(Nx.axes(a))]]
  defp along(:reverse, a, axis), do: [a, [axes: with_others(a, axis)]]
  defp along(:tile, a, _axis), do: [a, each(a, fn _ -> Enum.random(1..2) end)]
  defp along(op, a, axis) when op in @running, do: [a, [axis: axis, reverse: flag()]]

  defp along(:pad, a, _axis) do
    edge = &Enum.random(-div(&1 - 1, 2)..2)
    [a, scalar(a), each(a, &{edge.(&1), edge.(&1), Enum.random([0, 0, 1, 2])})]
  end

  defp along(:slice, a, _axis) do
    strides = each(a, fn _ -> Enum.random([1, 1, 2, 3]) end)
    [a, starts(a), each(a, &Enum.random(1..&1)), [strides: strides]]
  end

  defp along(:put_slice, a, _axis), do: [a, starts(a), like(a, each(a, &Enum.random(1..&1)))]

  defp along(:concatenate, a, axis) do
    other = like(a, List.replace_at(extents(a), axis, Enum.random(1..3)))
    [Enum.shuffle([a, other | subset([a])]), [axis: axis]]
  end

  defp along(:take, a, axis),
    do: [a, indices(subset([2, 3]), beyond(a, axis), vectorized()), [axis: axis]]

  defp along(:take_along_axis, a, axis) do
    shape = List.replace_at(extents(a), axis, Enum.random(1..4))
    [a, indices(shape, beyond(a, axis)), [axis: axis]]
  end

  defp along(:gather, a, axis) do
    axes = with_others(a, axis)
    [a, indices(subset([2, 3]) ++ [length(axes)], beyond(a, axis)), [axes: axes]]
  end

  defp along(op, a, axis) when op in [:indexed_add, :indexed_put] do
    {axes, count} = {with_others(a, axis), Enum.random(1..5)}
    least = axes |> Enum.map(&Nx.axis_size(a, &1)) |> Enum.min()
    rest = for other <- Nx.axes(a) -- axes, do: Nx.axis_size(a, other)
    [a, indices([count, length(axes)], 0..(least - 1)), like(a, [count | rest]), [axes: axes]]
  end

  defp along(op, a, axis) when op in [:argmax, :argmin],
    do: [a, subset(axis: axis, tie_break: :high, keep_axis: true, type: :u16)]

  defp along(op, a, axis) when op in [:sort, :argsort],
    do: [a, [axis: axis, direction: Enum.random([:asc, :desc]), stable: true]]

  defp along(op, a, _axis) when op in @windows, do: [a, window(a), dilated(a)]

  # The reference narrows the initial value to 32 bits.
  defp along(:window_reduce, a, _axis),
    do: [a, bits([], a.type), window(a), dilated(a), combiner(a)]

  # The reference adds up the source in 32 bits, whatever its type.
  defp along(op, a, _axis) when op in [:window_scatter_max, :window_scatter_min] do
    {window, opts} = {window(a), sliding(extents(a))}
    pooled = Nx.Defn.debug_expr_apply(&Nx.window_max(&1, window, opts), [Nx.to_template(a)])
    [a, bits(extents(pooled), a.type), bits([], a.type), window, opts]
  end

  defp along(:dot, a, axis) do
    batch = Enum.to_list(0..(Enum.random(0..axis) - 1)//1)
    contracted = Enum.shuffle(with_others(a, axis) -- batch)
    order = batch ++ Enum.shuffle(contracted ++ subset([:free]))
    shape = for b <- order, do: if(b == :free, do: Enum.random([2, 33]), else: Nx.axis_size(a, b))
    right = for b <- contracted, do: Enum.find_index(order, &(&1 == b))
    [a, contracted, batch, like(a, shape), right, batch]
  end

  # The reference takes batch groups in another order than Nx documents, so they are left out.
  defp along(:conv, a, _axis) when tuple_size(a.shape) >= 3 do
    [input, kernel, output] = for _ <- 1..3, do: Enum.shuffle(Nx.axes(a))
    [_, channels | space] = Enum.map(input, &Nx.axis_size(a, &1))
    groups = Enum.random([1, channels])
    sizes = [groups * Enum.random(1..2), div(channels, groups) | Enum.map(space, &reach/1)]
    shape = for {_, size} <- Enum.sort(Enum.zip(kernel, sizes)), do: size

    opts =
      [input_permutation: input, kernel_permutation: kernel, output_permutation: output] ++
        subset(input_dilation: steps(space), kernel_dilation: dilations(space))

    [a, tensor(shape, type(a.type)), [feature_group_size: groups] ++ opts ++ sliding(space)]
  end

  defp along(op, a, axis) when op in [:fft, :ifft],
    do: [a, [axis: axis] ++ subset(length: Enum.random([:power_of_two, 1, 6, 17]))]

  defp along(op, b, _axis)
       when op in [:solve, :triangular_solve] and tuple_size(b.shape) <= 2 and
              elem(b.shape, 0) <= 7 do
    a = dominant(Nx.axis_size(b, 0), Enum.random(f: 32, f: 64, c: 64))
    if op == :solve, do: [a, b], else: [a, b, subset(lower: false, transform_a: :transpose)]
  end

  defp along(_op, _a, _axis), do: nil

  defp partner(a, pool) do
    if flag(),
      do: pool |> Enum.filter(&(&1.shape in [a.shape, {}])) |> Enum.random(),
      else: like(a, a |> each(&Enum.random([1, &1, &1])) |> Enum.drop(Enum.random([0, 0, 1])))
  end

  defp like(a, shape),
    do: tensor(shape, type(a.type), if(one_in(6), do: vectorized(), else: a.vectorized_axes))

  defp scalar(a), do: tensor([], type(a.type))
  defp extents(a), do: Tuple.to_list(a.shape)
  defp each(a, fun), do: Enum.map(extents(a), fun)
  defp with_others(a, axis), do: Enum.filter(Nx.axes(a), &(&1 == axis or one_in(3)))
  defp beyond(a, axis), do: -1..Nx.axis_size(a, axis)
  defp starts(a), do: each(a, &if(flag(), do: Enum.random(0..&1), else: indices([], -1..&1)))

  defp reduction(%{shape: {}}), do: []
  defp reduction(a), do: subset(axes: with_others(a, Enum.random(Nx.axes(a))), keep_axes: true)

  # Subtraction shows the order of the elements, and is exact on integers.
  defp combiner(a), do: if(Nx.Type.integer?(a.type), do: &Nx.subtract/2, else: &Nx.max/2)

  defp window(a), do: List.to_tuple(each(a, &reach/1))
  defp reach(extent), do: Enum.random(1..min(extent, 3))
  defp steps(extents), do: Enum.map(extents, fn _ -> Enum.random(1..2) end)
  defp dilations(extents), do: Enum.map(extents, &if(&1 >= 5, do: 2, else: 1))
  defp dilated(a), do: sliding(extents(a)) ++ subset(window_dilations: dilations(extents(a)))

  defp sliding(extents) do
    edges = Enum.map(extents, fn _ -> {Enum.random(0..1), Enum.random(0..2)} end)
    [strides: steps(extents), padding: Enum.random([:valid, :same, edges])]
  end
end
