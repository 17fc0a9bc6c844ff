defmodule Bench.Workloads.Networks do
  @moduledoc """
  Whole networks in plain `defn`, as in `networks_jax.py` and `networks_torch.py`.

  Those that train have smooth activations. At a ReLU's corner, rounding decides whether a term of
  the gradient exists, and the sides could not be compared closely.
  """

  import Nx.Defn
  import Bench.Workloads.Kernels, only: [attend: 4, conv: 2]
  alias Axon.Activations

  defn bert({params, ids, mask}, opts \\ []) do
    x = norm(Nx.take(params.tokens, ids) + params.positions, params.norm)
    mask = mask |> Nx.new_axis(1) |> Nx.new_axis(1)

    fold(params.blocks, x, fn block, x ->
      {q, k, v} = project(x, block, opts)
      x = norm(x + dense(Nx.reshape(attend(q, k, v, mask), x), block.out), block.norm1)
      norm(x + feed_forward(x, block), block.norm2)
    end)
  end

  defn gpt2_step({params, ids, position, cache}, opts \\ []) do
    x = Nx.take(params.tokens, ids) + Nx.take(params.positions, position)
    mask = Nx.iota({1, 1, 1, Nx.axis_size(params.positions, 0)}) <= position

    {cache, x} =
      map_fold(params.blocks, cache, x, fn block, {keys, values}, x ->
        {q, k, v} = project(norm(x, block.norm1), block, opts)
        keys = Nx.put_slice(keys, [0, position, 0, 0], k)
        values = Nx.put_slice(values, [0, position, 0, 0], v)
        x = x + dense(Nx.reshape(attend(q, keys, values, mask), x), block.out)
        {{keys, values}, x + feed_forward(norm(x, block.norm2), block)}
      end)

    {Nx.dot(norm(x, params.norm), [2], params.tokens, [1]), cache}
  end

  defn mlp_step({params, velocity, x, labels}) do
    step(params, velocity, labels, fn {hidden, head} ->
      dense(fold(hidden, x, &Activations.silu(dense(&2, &1))), head)
    end)
  end

  defn cnn_step({params, velocity, x, labels}) do
    step(params, velocity, labels, fn {stages, head} ->
      x = fold(stages, x, fn {keep, halve}, x -> x |> convolve(keep, 1) |> convolve(halve, 2) end)
      dense(Nx.mean(x, axes: [1, 2]), head)
    end)
  end

  # Cross-entropy, and gradient descent with momentum. Nx's gradients are f32 or wider.
  defn step(params, velocity, labels, predict) do
    {loss, gradient} =
      value_and_grad(params, fn params ->
        scores = Activations.log_softmax(predict.(params))
        -Nx.mean(Nx.take_along_axis(scores, Nx.new_axis(labels, 1), axis: 1))
      end)

    velocity = zip(velocity, gradient, &Nx.as_type(0.9 * &1 + &2, Nx.type(&1)))
    {loss, zip(params, velocity, &(&1 - 0.01 * &2)), velocity}
  end

  defnp convolve(x, {w, b}, stride), do: Activations.silu(conv({x, w}, stride: stride) + b)
  defn dense(x, {w, b}), do: Nx.dot(x, w) + b
  defn norm(x, {scale, shift}), do: Axon.Layers.layer_norm(x, scale, shift)

  defnp feed_forward(x, block),
    do: x |> dense(block.up) |> Activations.gelu() |> dense(block.down)

  defnp project(x, block, opts) do
    shape = {Nx.axis_size(x, 0), Nx.axis_size(x, 1), opts[:heads], :auto}
    heads = &Nx.reshape(dense(x, &1), shape)
    {heads.(block.q), heads.(block.k), heads.(block.v)}
  end

  deftransform fold(layers, x, fun), do: layers |> Tuple.to_list() |> Enum.reduce(x, fun)

  deftransformp map_fold(layers, states, x, fun) do
    pairs = Enum.zip(Tuple.to_list(layers), Tuple.to_list(states))
    {states, x} = Enum.map_reduce(pairs, x, fn {layer, state}, x -> fun.(layer, state, x) end)
    {List.to_tuple(states), x}
  end

  deftransformp zip(a, b, fun) do
    if is_tuple(a),
      do: List.to_tuple(Enum.zip_with(Tuple.to_list(a), Tuple.to_list(b), &zip(&1, &2, fun))),
      else: fun.(a, b)
  end
end
