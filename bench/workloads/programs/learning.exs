defmodule Bench.Workloads.Learning do
  @moduledoc "Clustering, recurrent networks and training loops, as in `learning_jax.py`."

  import Nx.Defn

  defn k_means({noise, labels, truth}, opts \\ []) do
    x = noise + Nx.take(truth, labels)
    k = Nx.axis_size(truth, 0)

    {centres, _} =
      while {centres = x[0..(k - 1)], x}, _ <- 1..opts[:steps] do
        distances = Nx.sum((Nx.new_axis(x, 1) - centres) ** 2, axes: [2])
        members = Nx.argmin(distances, axis: 1, keep_axis: true) == Nx.iota({1, k})
        sizes = Nx.new_axis(Nx.sum(members, axes: [0]), 1)
        {Nx.dot(members, [0], x, [0]) / max(sizes, 1), x}
      end

    centres
  end

  defn lstm({inputs, w, u, bias}) do
    {steps, batch, _} = Nx.shape(inputs)
    width = Nx.axis_size(u, 0)
    zero = Nx.broadcast(0.0, {batch, width})

    {out, _, _, _} =
      while {out = Nx.broadcast(zero, {steps, batch, width}), h = zero, c = zero,
             {inputs, w, u, bias}},
            t <- 0..(steps - 1) do
        gates = Nx.reshape(Nx.dot(inputs[t], w) + Nx.dot(h, u) + bias, {batch, 4, width})
        c = Nx.sigmoid(gates[[.., 1]]) * c + Nx.sigmoid(gates[[.., 0]]) * Nx.tanh(gates[[.., 2]])
        h = Nx.sigmoid(gates[[.., 3]]) * Nx.tanh(c)
        {Nx.put_slice(out, [t, 0, 0], Nx.new_axis(h, 0)), h, c, {inputs, w, u, bias}}
      end

    out
  end

  @doc "Backpropagation through time."
  defn rnn_gradient({inputs, w, u}) do
    grad({w, u}, fn {w, u} ->
      zero = Nx.broadcast(0.0, {Nx.axis_size(inputs, 1), Nx.axis_size(u, 0)})

      {loss, _, _} =
        while {loss = 0.0, h = zero, {inputs, w, u}}, t <- 0..(Nx.axis_size(inputs, 0) - 1) do
          h = Nx.tanh(Nx.dot(inputs[t], w) + Nx.dot(h, u))
          {loss + Nx.mean(h * h), h, {inputs, w, u}}
        end

      loss
    end)
  end

  defn logistic_regression({x, labels}, opts \\ []) do
    {w, _, _} =
      while {w = 0 * x[0], x, labels}, _ <- 1..opts[:steps] do
        slope =
          grad(w, fn w ->
            logits = Nx.dot(x, w)
            Nx.mean(Nx.log1p(Nx.exp(logits)) - labels * logits)
          end)

        {w - 0.1 * slope, x, labels}
      end

    w
  end

  @doc "An epoch of Adam on a small regression network."
  defn adam_epoch({batches, targets, w1, w2}) do
    {{w1, _, _}, {w2, _, _}, _} =
      while {first = {w1, 0 * w1, 0 * w1}, second = {w2, 0 * w2, 0 * w2}, {batches, targets}},
            t <- 0..(Nx.axis_size(batches, 0) - 1) do
        {g1, g2} =
          grad({elem(first, 0), elem(second, 0)}, fn {w1, w2} ->
            Nx.mean((Nx.dot(Nx.tanh(Nx.dot(batches[t], w1)), w2) - targets[t]) ** 2)
          end)

        {adam(first, g1, t + 1), adam(second, g2, t + 1), {batches, targets}}
      end

    {w1, w2}
  end

  defnp adam({w, m, v}, slope, t) do
    {m, v} = {0.9 * m + 0.1 * slope, 0.999 * v + 0.001 * slope * slope}
    {w - 0.001 * m / (1 - 0.9 ** t) / (Nx.sqrt(v / (1 - 0.999 ** t)) + 1.0e-8), m, v}
  end
end
