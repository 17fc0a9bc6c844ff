defmodule Rexla.Stepwise do
  @moduledoc false
  # Eager reductions whose function cannot be traced. It is called for each element, on scalars of
  # the device, in the order and with the types of the compiled form.

  alias Nx.Tensor, as: T
  alias Rexla.Value

  @doc "`Nx.Defn.Evaluator`'s functions refuse expressions, and no expression takes a device tensor."
  @spec needed?(function()) :: boolean()
  def needed?(fun) do
    info = Function.info(fun)

    info[:module] == Nx.Defn.Evaluator or
      Enum.any?(info[:env], &match?(%T{data: %{__struct__: Rexla.Backend}}, &1))
  end

  @doc "`rest` is what the backend's callback takes after the two tensors, which are on one device."
  @spec run(:reduce | :window_reduce, Value.tensor(), [Value.tensor()], [term()]) ::
          Value.tensor()
  def run(op, out, tensors, rest) do
    [tensor, initial] = Enum.map(tensors, &Nx.as_type(&1, out.type))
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
