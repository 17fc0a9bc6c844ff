defmodule Rexla.Quantization.Rounding do
  @moduledoc false
  # Rounds a matrix to codes and scales. The work is compiled for the device that holds the matrix, or
  # for the CPU if another backend does, so floats never travel to the device of the result.
  #
  # A group's scale takes the sign that sends its largest weight to the most negative code, which uses
  # every level. A search then tries scales near that one, and keeps the one of least squared error.
  # Errors count for more in columns of small weights, which in a trained model tend to meet large inputs.

  import Nx.Defn
  alias Rexla.{Buffer, Client, Placement}
  alias Rexla.Quantization.Layout

  # The largest weight of a group is tried at this many steps, of this many levels, either side of the last code.
  @steps 8
  @step 0.125

  # Keeps a column of nearly zeros from deciding the scale of its group.
  @damping 0.05

  # A scale fits f16 if rounding moves it by no more than this part of itself.
  @f16_tolerance 1 / 64
  @max_f32 (2 - 2 ** -23) * 2.0 ** 127

  # Of bf16, f16 and f8.
  @narrow_maxima [(2 - 2 ** -7) * 2.0 ** 127, 65_504.0, 57_344.0]

  @doc "Quantises `kernel` in groups along `axis`. With no `backend`, the result is on the kernel's."
  @spec quantize(Nx.Tensor.t(), 0 | 1, Layout.t(), module() | {module(), keyword()} | nil) ::
          {:ok, Nx.Tensor.t(), Nx.Tensor.t()} | :not_finite
  def quantize(%{data: %Nx.TemplateBackend{}, shape: shape}, axis, layout, _backend) do
    {codes, scales} = Layout.templates(layout, {elem(shape, 1 - axis), elem(shape, axis)})
    {:ok, codes, scales}
  end

  def quantize(kernel, axis, layout, backend) do
    opts = [axis: axis, bits: layout.bits, group_size: layout.group_size]
    backend = backend || backend_of(kernel)

    with {:ok, codes, scales} <-
           beside([kernel], fn [kernel], run -> round_with(run, kernel, opts) end),
         do: {:ok, Nx.backend_transfer(codes, backend), Nx.backend_transfer(scales, backend)}
  end

  defp round_with(run, kernel, opts) do
    {wide, finite?, fits?} = run.(&scales(&1, opts), [kernel])

    if Nx.to_number(finite?) == 1 do
      type = if Nx.to_number(fits?) == 1, do: :f16, else: :f32
      {codes, scales} = run.(&codes(&1, &2, [type: type] ++ opts), [kernel, wide])
      {:ok, codes, scales}
    else
      :not_finite
    end
  end

  @doc "Whether `kernel`, with its inputs along `axis`, has the values of `table`. Templates have none."
  @spec equal?(Nx.Tensor.t(), Nx.Tensor.t(), 0 | 1) :: boolean()
  def equal?(table, kernel, axis) do
    not Enum.any?([table, kernel], &is_struct(&1.data, Nx.TemplateBackend)) and
      beside([table, kernel], fn args, run ->
        Nx.to_number(run.(&Nx.all(Nx.equal(rows(&1, 1), rows(&2, axis))), args)) == 1
      end)
  end

  # Calls `fun` with the tensors on one client, and a function that compiles for it. Copies are freed.
  defp beside([first | _] = tensors, fun) do
    client =
      if match?(%{buffer: %Buffer{}}, first.data),
        do: Placement.client_of([first]),
        else: Client.fetch!(client: :host)

    home = [client: client.name, device_id: client.device_id]

    place =
      &if(Placement.on?(&1, client), do: &1, else: Nx.backend_copy(&1, {Rexla.Backend, home}))

    placed = Enum.map(tensors, place)

    try do
      # Compiling for each shape on purpose does not set off the warning about recompilation.
      fun.(placed, &apply(Rexla.compile(&1, &2, home), &2))
    after
      for {copy, tensor} <- Enum.zip(placed, tensors),
          not Placement.on?(tensor, client),
          do: Nx.backend_deallocate(copy)
    end
  end

  defp backend_of(%{data: %{buffer: %Buffer{}}} = tensor) do
    client = Placement.client_of([tensor])
    {Rexla.Backend, client: client.name, device_id: client.device_id}
  end

  defp backend_of(%{data: %backend{}}), do: backend

  defnp scales(kernel, opts) do
    weights = groups(kernel, opts)
    levels = levels(opts[:bits])
    {high, low} = {Nx.reduce_max(weights, axes: [2]), Nx.reduce_min(weights, axes: [2])}
    extreme = Nx.select(high > -low, high, low)
    divisor = Nx.new_axis(Nx.select(extreme == 0, 1, -extreme), 2)
    importance = importance(weights)
    none = Nx.broadcast(Nx.Constants.infinity(:f32), extreme)

    {{best, _error}, _} =
      while {{best = none, least = none}, {weights, divisor, importance}},
            step <- -@steps..@steps do
        level = levels + step * @step
        exact = weights / divisor * level
        miss = nearest(exact, levels) - exact
        error = Nx.sum(importance * miss * miss, axes: [2]) / (level * level)

        {{Nx.select(error < least, level, best), min(error, least)},
         {weights, divisor, importance}}
      end

    limit = ceiling(Nx.abs(extreme)) / levels
    scales = min(max(-extreme / best, -limit), limit)
    fits? = Nx.all(Nx.abs(Nx.as_type(scales, :f16) - scales) <= Nx.abs(scales) * @f16_tolerance)
    {scales, Nx.all(Nx.abs(extreme) <= @max_f32), fits?}
  end

  # The greatest number of the narrowest float that holds `magnitude`. No level may pass it, or a
  # layer that computes in that type would get an infinite weight.
  deftransformp ceiling(magnitude) do
    Enum.reduce(@narrow_maxima, @max_f32, &Nx.select(Nx.less_equal(magnitude, &1), &1, &2))
  end

  # The inverse square of each column's mean magnitude, relative to its group's. No sum can overflow.
  defnp importance(weights) do
    sizes = Nx.sum(Nx.abs(weights) / (2 * Nx.size(weights)), axes: [0])
    mean = Nx.mean(sizes, axes: [1], keep_axes: true)
    relative = sizes / Nx.select(mean == 0, 1, mean)
    1 / (relative * relative + @damping)
  end

  defnp codes(kernel, scales, opts) do
    scales = Nx.as_type(scales, opts[:type])
    divisor = Nx.new_axis(Nx.select(scales == 0, 1, Nx.as_type(scales, :f32)), 2)
    values = nearest(groups(kernel, opts) / divisor, levels(opts[:bits]))
    {Layout.pack(Nx.flatten(values, axes: [1, 2]), opts[:bits]), scales}
  end

  defnp nearest(values, levels), do: Nx.clip(Nx.round(values), -levels, levels - 1)

  defnp groups(kernel, opts) do
    matrix = kernel |> rows(opts[:axis]) |> Nx.as_type(:f32)
    Nx.reshape(matrix, {Nx.axis_size(matrix, 0), :auto, opts[:group_size]})
  end

  deftransformp rows(kernel, axis),
    do: kernel |> Nx.transpose(axes: [1 - axis, axis]) |> Nx.rename([nil, nil])

  deftransformp levels(bits), do: 2 ** (bits - 1)
end
