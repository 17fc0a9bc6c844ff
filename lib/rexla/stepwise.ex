defmodule Rexla.Stepwise do
  @moduledoc false
  # Eager reductions whose function cannot be traced. It is called for each element, on scalars of
  # the device, in the order and with the types of the compiled form.

  alias Nx.Tensor, as: T
  alias Rexla.Jit.Closure
  alias Rexla.{Placement, Value}

  @doc """
  Calls `traced`, which compiles the reduction, or else runs it step by step. `rest` is what the
  backend's callback takes after the two tensors.
  """
  @spec unless_traceable(op, Value.tensor(), [Value.tensor()], [term()], (-> Value.tensor())) ::
          Value.tensor()
        when op: :reduce | :window_reduce
  def unless_traceable(op, out, tensors, rest, traced) do
    fun = List.last(rest)

    # The evaluator's functions refuse expressions, and no expression takes a device tensor.
    if Function.info(fun, :module) == {:module, Nx.Defn.Evaluator} or holds_tensor?([fun]),
      do: run(op, out, tensors, rest),
      else: attempt(traced, fun, out.type) || run(op, out, tensors, rest)
  end

  # A function can also fetch a device tensor from elsewhere, or read its arguments' values. Tracing
  # it again tells such a failure from one of the run, which must not be repeated.
  defp attempt(traced, fun, type) do
    traced.()
  rescue
    error -> if traces?(fun, type), do: reraise(error, __STACKTRACE__)
  end

  defp traces?(fun, type) do
    scalar = Nx.template({}, type)
    Nx.Defn.debug_expr_apply(fun, [scalar, scalar], on_conflict: :force)
    true
  rescue
    _ -> false
  after
    Process.delete(Nx.Defn.Debug)
  end

  defp holds_tensor?([%T{data: data} | terms]),
    do: is_struct(data, Rexla.Backend) or holds_tensor?(terms)

  defp holds_tensor?([[head | tail] | terms]), do: holds_tensor?([head, tail | terms])
  defp holds_tensor?([%{} = map | terms]), do: holds_tensor?([Map.to_list(map) | terms])

  defp holds_tensor?([tuple | terms]) when is_tuple(tuple),
    do: holds_tensor?([Tuple.to_list(tuple) | terms])

  defp holds_tensor?([fun | terms]) when is_function(fun),
    do: holds_tensor?([Closure.held(fun) | terms])

  defp holds_tensor?([_ | terms]), do: holds_tensor?(terms)
  defp holds_tensor?([]), do: false

  defp run(op, out, tensors, rest) do
    client = Placement.client_of(tensors)

    [tensor, initial] =
      for tensor <- tensors do
        Placement.admit!(tensor, client)
        tensor |> Nx.backend_copy({Rexla.Backend, client: client}) |> Nx.as_type(out.type)
      end

    {options, [fun]} = Enum.split(rest, -1)

    results =
      for group <- groups(op, tensor, initial, options) do
        group |> Nx.flatten() |> rows() |> Enum.reduce(initial, &step(fun, &1, &2))
      end

    %{out | data: Nx.reshape(Nx.stack(results), out.shape).data}
  end

  # A function that returns a constant gives it on the default backend.
  defp step(fun, element, acc) do
    fun.(Nx.reshape(element, {}), acc)
    |> Nx.as_type(acc.type)
    |> Nx.backend_copy({Rexla.Backend, client: acc.data.buffer.client})
  end

  defp groups(:reduce, tensor, _initial, [opts]) do
    axes = Enum.sort(opts[:axes] || Nx.axes(tensor))
    length = tensor.shape |> Value.extents(axes) |> Tuple.product()
    order = (Nx.axes(tensor) -- axes) ++ axes
    tensor |> Nx.transpose(axes: order) |> Nx.reshape({:auto, length}) |> rows()
  end

  defp groups(:window_reduce, tensor, initial, [window, opts]) do
    padded = Nx.pad(tensor, initial, for({low, high} <- opts[:padding], do: {low, high, 0}))
    dilations = opts[:window_dilations]
    spans = Enum.zip_with(Tuple.to_list(window), dilations, &((&1 - 1) * &2 + 1))

    [Tuple.to_list(padded.shape), spans, opts[:strides]]
    |> Enum.zip_with(fn [extent, span, stride] -> 0..(extent - span)//stride end)
    |> List.foldr([[]], fn range, tails -> for at <- range, tail <- tails, do: [at | tail] end)
    |> Stream.map(&Nx.slice(padded, &1, spans, strides: dilations))
  end

  defp rows(tensor), do: Nx.to_batched(tensor, 1)
end
