defmodule Bench.Workloads.Training do
  @moduledoc """
  Training steps from Axon's layers, and single gradients, as in `training_jax.py` and
  `training_torch.py`. Keys have no bias, since its gradient is all rounding error.
  """

  import Nx.Defn
  import Bench.Workloads.Kernels, only: [attend: 4, conv: 2]
  import Bench.Workloads.Networks, only: [dense: 2, fold: 3, norm: 2, step: 4]
  alias Axon.{Activations, Layers}

  defn gpt_step({params, velocity, ids, labels}, opts \\ []) do
    step(params, velocity, labels, fn {tokens, positions, blocks} ->
      x =
        transformer(Nx.take(tokens, ids) + positions, blocks, causal(Nx.axis_size(ids, 1)), opts)

      Nx.dot(Nx.reshape(x, {Nx.size(ids), :auto}), [1], tokens, [1])
    end)
  end

  defn encoder_step({params, velocity, {ids, mask}, labels}, opts \\ []) do
    step(params, velocity, labels, fn {tokens, positions, blocks, head} ->
      mask = mask |> Nx.new_axis(1) |> Nx.new_axis(1)
      x = transformer(Nx.take(tokens, ids) + positions, blocks, mask, opts)
      dense(Nx.mean(x, axes: [1]), head)
    end)
  end

  defn vit_step({params, velocity, images, labels}, opts \\ []) do
    step(params, velocity, labels, fn {patch, positions, blocks, head} ->
      x = Layers.conv(images, patch, strides: Nx.axis_size(patch, 0))
      x = Nx.reshape(x, {Nx.axis_size(x, 0), :auto, Nx.axis_size(x, 3)})
      dense(Nx.mean(transformer(x + positions, blocks, 1, opts), axes: [1]), head)
    end)
  end

  defn resnet_step({params, velocity, images, labels}) do
    step(params, velocity, labels, fn {stem, stages, head} ->
      x = Activations.silu(normed_conv(images, stem, 2))
      x = Layers.max_pool(x, kernel_size: 3, strides: 2, padding: [{1, 1}, {1, 1}])
      dense(Nx.mean(fold(stages, x, &residual/2), axes: [1, 2]), head)
    end)
  end

  defn unet_step({params, velocity, images, labels}) do
    step(params, velocity, labels, fn {levels, head} ->
      Nx.reshape(dense(unet(images, levels), head), {Nx.size(labels), :auto})
    end)
  end

  defn lstm_step({params, velocity, inputs, labels}) do
    step(params, velocity, labels, fn {w, u, head} ->
      {batch, width} = {Nx.axis_size(inputs, 1), Nx.axis_size(u, 0)}
      zero = Nx.broadcast(0.0, {batch, width})

      {h, _, _, _} =
        while {h = zero, c = zero, w, u}, x <- inputs do
          gates = Nx.reshape(dense(x, w) + Nx.dot(h, u), {batch, 4, width})

          c =
            Nx.sigmoid(gates[[.., 1]]) * c + Nx.sigmoid(gates[[.., 0]]) * Nx.tanh(gates[[.., 2]])

          {Nx.sigmoid(gates[[.., 3]]) * Nx.tanh(c), c, w, u}
        end

      dense(h, head)
    end)
  end

  defn causal_attention({q, k, v}), do: attend(q, k, v, causal(Nx.axis_size(q, 1)))

  defn attention_gradients({q, k, v, dy}, opts \\ []) do
    mask = if opts[:causal], do: causal(Nx.axis_size(q, 1)), else: Nx.broadcast(1, {1, 1, 1, 1})
    {dq, dk, dv} = grad({q, k, v}, fn {q, k, v} -> Nx.sum(attend(q, k, v, mask) * dy) end)
    {Nx.as_type(dq, Nx.type(q)), Nx.as_type(dk, Nx.type(k)), Nx.as_type(dv, Nx.type(v))}
  end

  defn patch_gradient({x, w, dy}),
    do: grad(x, &Nx.sum(Layers.conv(&1, w, strides: Nx.axis_size(w, 0)) * dy))

  defn average_pool_gradient({x, dy}, opts \\ []),
    do: grad(x, &Nx.sum(Layers.avg_pool(&1, kernel_size: opts[:side], strides: opts[:side]) * dy))

  defn max_pool_gradient({x, dy}) do
    pool = &Layers.max_pool(&1, kernel_size: 3, strides: 2, padding: [{1, 1}, {1, 1}])
    grad(x, &Nx.sum(pool.(&1) * dy))
  end

  defn cholesky_gradient({a}),
    do: grad(a, &Nx.sum(Nx.LinAlg.cholesky(Nx.dot(&1, [1], &1, [1]) + Nx.eye(Nx.shape(a)))))

  defnp transformer(x, blocks, mask, opts) do
    fold(blocks, x, fn {first, q, k, v, out, second, up, down}, x ->
      y = norm(x, first)
      heads = &Nx.reshape(&1, {Nx.axis_size(x, 0), Nx.axis_size(x, 1), opts[:heads], :auto})
      y = attend(heads.(dense(y, q)), heads.(Nx.dot(y, k)), heads.(dense(y, v)), mask)
      x = x + dense(Nx.reshape(y, x), out)
      x + dense(Activations.gelu(dense(norm(x, second), up)), down)
    end)
  end

  deftransformp causal(tokens) do
    shape = {1, 1, tokens, tokens}
    Nx.less_equal(Nx.iota(shape, axis: 3), Nx.iota(shape, axis: 2))
  end

  # A block that has a third convolution halves the image.
  deftransformp residual(block, x) do
    stride = tuple_size(block) - 1
    y = x |> normed_conv(elem(block, 0), stride) |> Activations.silu()
    shortcut = if stride == 1, do: x, else: normed_conv(x, elem(block, 2), stride)
    y |> normed_conv(elem(block, 1), 1) |> Nx.add(shortcut) |> Activations.silu()
  end

  deftransformp unet(x, level) do
    case level do
      {only} ->
        Activations.silu(normed_conv(x, only, 1))

      {down, inner, up, joined} ->
        x = Activations.silu(normed_conv(x, down, 1))
        y = x |> Layers.avg_pool(kernel_size: 2, strides: 2) |> unet(inner)
        y = Layers.conv_transpose(y, up, strides: 2)
        [x, y] |> Nx.concatenate(axis: 3) |> normed_conv(joined, 1) |> Activations.silu()
    end
  end

  deftransformp normed_conv(x, {w, scale, shift}, stride) do
    Layers.batch_norm(conv({x, w}, stride: stride), scale, shift, shift, scale, mode: :train).output
  end
end
