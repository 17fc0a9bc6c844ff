defmodule Rexla.Lowering.General do
  @moduledoc false
  # Ops that are algorithms of their own: sorts, scatters, transforms, solves, and reductions with a
  # user's function. Their statements take any axis and type, so little but the names changes here.

  import Rexla.Value
  alias Nx.Defn.Expr
  alias Rexla.Lowering.{Contraction, Elementwise, Movement, Narrow}
  alias Rexla.Value

  # The operators that have a reduction and a window op of their own.
  @operators %{
    add: {:sum, :window_sum},
    multiply: {:product, :window_product},
    min: {:reduce_min, :window_min},
    max: {:reduce_max, :window_max}
  }

  @spec ops() :: [atom()]
  def ops do
    ~w(sort argsort indexed_add indexed_put window_scatter_max window_scatter_min fft ifft
       triangular_solve reduce window_reduce)a
  end

  @doc """
  The operator that the function of a reduction applies to its two arguments, if that is all it does.
  Nx lets a reduction take its elements in any order, so such a one need not take them one by one.
  """
  @spec operator(Value.tensor()) :: atom() | nil
  def operator(%{data: %Expr{op: :fun, args: [parameters, %{data: body, type: type}, _]}} = fun) do
    ids = &(&1 |> Enum.map(fn node -> node.data.id end) |> Enum.sort())

    if is_map_key(@operators, body.op) and type == fun.type and
         ids.(body.args) == ids.(parameters),
       do: body.op
  end

  @doc """
  The function of a reduction arrives as `{position, extra}`: its graph, which computes in the
  result's type, and the values that it takes after the element and the accumulator. One that
  `operator/1` knows arrives as that operator's name.
  """
  @spec lower(atom(), [term()], Value.spec(), keyword()) :: Value.t()
  def lower(op, [a, opts], out, _opts) when op in [:sort, :argsort],
    do: new(op, [a], [axis: opts[:axis], descending: opts[:direction] == :desc], out)

  def lower(op, [a, opts], {type, _} = out, _opts) when op in [:fft, :ifft] do
    attributes = [axis: opts[:axis], length: opts[:length], inverse: op == :ifft]
    new(:fft, [convert(a, type)], attributes, out)
  end

  def lower(op, [a, indices, updates, opts], {type, _} = out, _opts)
      when op in [:indexed_add, :indexed_put] do
    args = [a, unflatten(updates, a, indices, opts[:axes])]
    args = if op == :indexed_put, do: Enum.map(args, &convert(&1, type)), else: args

    Narrow.compute(args, out, fn [a, updates], out ->
      new(op, [a, Movement.index(indices), updates], [axes: opts[:axes]], out)
    end)
  end

  def lower(op, [a, source, initial, window, opts], out, _opts)
      when op in [:window_scatter_max, :window_scatter_min] do
    {low, high} = Enum.unzip(opts[:padding])
    attributes = [sizes: Tuple.to_list(window), strides: opts[:strides], low: low, high: high]
    attributes = attributes ++ for {:window_dilations, steps} <- opts, do: {:dilations, steps}
    Narrow.compute([source, initial], out, &new(op, [a | &1], attributes, &2))
  end

  def lower(:triangular_solve, [a, b, opts], out, _opts) do
    attributes = [
      lower: !!opts[:lower],
      right: !opts[:left_side],
      transpose: opts[:transform_a] == :transpose,
      conjugate: opts[:transform_a] == :conjugate
    ]

    Narrow.compute([a, b], out, &new(:triangular_solve, &1, attributes, &2))
  end

  def lower(:reduce, [a, initial, reduce, operator], {type, _} = out, opts)
      when is_atom(operator) do
    {reduction, _} = @operators[operator]
    total = Contraction.lower(reduction, [convert(a, type), reduce], out, opts)
    Elementwise.lower(operator, [convert(initial, type), total], out, opts)
  end

  def lower(:window_reduce, [a, initial, window, pool, operator], {type, _} = out, opts)
      when is_atom(operator) do
    {{_, reduction}, initial} = {@operators[operator], convert(initial, type)}
    padded = Movement.pad_edges(convert(a, type), initial, pool[:padding])
    pool = Keyword.update!(pool, :padding, &Enum.map(&1, fn _ -> {0, 0} end))
    total = Contraction.lower(reduction, [padded, window, pool], out, opts)
    Elementwise.lower(operator, [initial, total], out, opts)
  end

  def lower(:reduce, [a, initial, opts, {function, extra}], {type, _} = out, _opts) do
    args = [convert(a, type), convert(initial, type) | extra]
    Contraction.reduce(:reduce, args, opts[:axes], [function: function], out)
  end

  def lower(:window_reduce, [a, initial, window, opts, {function, extra}], {type, _} = out, _) do
    initial = convert(initial, type)

    attributes = [
      sizes: Tuple.to_list(window),
      strides: opts[:strides],
      dilations: opts[:window_dilations],
      function: function
    ]

    padded = Movement.pad_edges(convert(a, type), initial, opts[:padding])
    new(:window_reduce, [padded, initial | extra], attributes, out)
  end

  # Nx flattens the updates of a vectorized tensor, even where each is a whole slice.
  defp unflatten(%{shape: {_}} = updates, a, %{shape: {count, _}}, axes),
    do:
      reshape(updates, a.shape |> extents(Nx.axes(a.shape) -- axes) |> Tuple.insert_at(0, count))

  defp unflatten(updates, _a, _indices, _axes), do: updates
end
