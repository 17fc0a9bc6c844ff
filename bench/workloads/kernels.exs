defmodule Bench.Workloads.Kernels do
  @moduledoc """
  Single operations, each taking a tuple of its inputs. `kernels_jax.py` and `kernels_torch.py` have
  the same in the same order. Images are NHWC and filters HWIO, as in Axon, unless a name says not.
  """

  import Nx.Defn

  @spec add(tuple()) :: Nx.Tensor.t()
  def add({a, b}), do: Nx.add(a, b)

  @spec add_each(tuple()) :: tuple()
  def add_each(xs), do: xs |> Tuple.to_list() |> Enum.map(&Nx.add(&1, &1)) |> List.to_tuple()

  defn gelu({x}), do: Axon.Activations.gelu(x)
  defn softmax({x}), do: Axon.Activations.softmax(x)
  defn layer_norm({x, scale, shift}), do: Axon.Layers.layer_norm(x, scale, shift)
  defn sum({x}, opts \\ []), do: Nx.sum(x, axes: opts[:axes])
  defn transpose({x}, opts \\ []), do: Nx.transpose(x, axes: opts[:axes])
  defn transpose_add({a, b}), do: Nx.transpose(a) + b
  defn product({a, b}), do: Nx.dot(a, b)
  defn batched_product({a, b}), do: Nx.dot(a, [2], [0], b, [1], [0])
  defn integer_product({a, b}), do: Nx.dot(Nx.as_type(a, :s32), Nx.as_type(b, :s32))
  defn codebook_product({x, codes, book}), do: Nx.dot(x, [1], Nx.take(book, codes), [1])

  defn stacked_product({x, codes}) do
    fields =
      Nx.stack([codes &&& 3, codes >>> 2 &&& 3, codes >>> 4 &&& 3, codes >>> 6 &&& 3], axis: -1)

    Nx.dot(x, [1], Nx.flatten(fields, axes: [1, 2]), [1])
  end

  defn attention({q, k, v}), do: attend(q, k, v, Nx.broadcast(1, {1, 1, 1, 1}))

  @doc "Attention over `{batch, tokens, heads, depth}`, in the ops that Bumblebee's layers trace to."
  defn attend(q, k, v, mask) do
    type = Nx.type(q)
    scores = Nx.dot(heads_first(q), [3], [0, 1], heads_first(k), [3], [0, 1])
    scores = scores * (1 / Nx.as_type(Nx.sqrt(Nx.axis_size(q, 3)), type))
    bias = Nx.select(mask, Nx.tensor(0.0, type: type), Nx.Constants.min_finite(type))
    weights = Axon.Activations.softmax(scores + bias)
    heads_first(Nx.dot(weights, [3], [0, 1], heads_first(v), [2], [0, 1]))
  end

  defnp heads_first(x), do: Nx.transpose(x, axes: [0, 2, 1, 3])

  defn conv({x, w}, opts \\ []) do
    pad = div(Nx.axis_size(w, 0), 2)

    Nx.conv(x, w,
      strides: opts[:stride],
      padding: [{pad, pad}, {pad, pad}],
      feature_group_size: div(Nx.axis_size(x, 3), Nx.axis_size(w, 2)),
      input_permutation: [0, 3, 1, 2],
      kernel_permutation: [3, 2, 0, 1],
      output_permutation: [0, 3, 1, 2]
    )
  end

  defn conv_channels_first({x, w}), do: Nx.conv(x, w, padding: :same)
  defn conv_gradients({x, w, dy}, opts \\ []), do: grad({x, w}, &Nx.sum(conv(&1, opts) * dy))
  defn sort({x}), do: Nx.sort(x, axis: -1)
  defn argsort({x}), do: Nx.argsort(x, axis: -1, stable: true)
  defn top_k({x}, opts \\ []), do: Nx.top_k(x, k: opts[:k])
  defn cumulative_sum({x}, opts \\ []), do: Nx.cumulative_sum(x, axis: opts[:axis])
  defn gather({table, indices}), do: Nx.take(table, indices)

  defn uniform({seed}, opts \\ []),
    do: Nx.Random.uniform_split(key(seed), 0.0, 1.0, shape: {opts[:size]})

  defn normal({seed}, opts \\ []),
    do: Nx.Random.normal_split(key(seed), 0.0, 1.0, shape: {opts[:size]})

  defnp key(seed), do: Nx.Random.key(Nx.as_type(seed, :s64))

  defn fft({x}), do: Nx.fft(x)
  defn cholesky({x}), do: Nx.LinAlg.cholesky(x)
  defn lu({x}), do: x |> Nx.LinAlg.lu() |> elem(2)
  defn triangular_solve({a, b}), do: Nx.LinAlg.triangular_solve(a, b)
  defn svd({x}), do: Nx.LinAlg.svd(x, full_matrices?: false)

  # Magnitudes, since the sides choose different signs.
  defn qr({x}) do
    {q, r} = Nx.LinAlg.qr(x)
    {Nx.abs(q), Nx.abs(r)}
  end

  defn loop({x, a, b}, opts \\ []) do
    {x, _, _, _} = while({x, a, b, i = 0}, i < opts[:steps], do: {x * a + b, a, b, i + 1})
    x
  end
end
