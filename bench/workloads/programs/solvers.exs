defmodule Bench.Workloads.Solvers do
  @moduledoc "Solvers, filters and batches of tiny factorisations, as in `solvers_jax.py`."

  import Nx.Defn

  @doc "Solves for each row of `sides` in turn."
  defn conjugate_gradients({a, sides}) do
    {solutions, _} =
      while {rows = sides, a}, i <- 0..(Nx.axis_size(sides, 0) - 1) do
        b = rows[i]

        {x, _, _, _, _} =
          while {x = 0 * b, r = b, p = b, norm = Nx.dot(b, b), a}, norm > 1.0e-10 do
            ap = Nx.dot(a, p)
            step = norm / Nx.dot(p, ap)
            r = r - step * ap
            next = Nx.dot(r, r)
            {x + step * p, r, r + next / norm * p, next, a}
          end

        {Nx.put_slice(rows, [i, 0], Nx.new_axis(x, 0)), a}
      end

    solutions
  end

  @doc "Kepler's equation for each mean anomaly, by Newton's method."
  defn kepler({anomalies}) do
    while out = anomalies, i <- 0..(Nx.size(anomalies) - 1) do
      {e, _, _} =
        while {e = out[i], mean = out[i], step = 1.0}, Nx.abs(step) > 1.0e-4 do
          step = (e - 0.6 * Nx.sin(e) - mean) / (1 - 0.6 * Nx.cos(e))
          {e - step, mean, step}
        end

      put(out, i, e)
    end
  end

  @doc "Follows the root of `a x + x³ = b` as `b` goes through the rows of `sides`."
  defn newton_system({a, sides}) do
    {x, _} =
      while {x = 0 * sides[0], a}, b <- sides do
        {x, _, _, _} =
          while {x, a, b, change = 1.0}, change > 1.0e-4 do
            jacobian = a + Nx.make_diagonal(3 * x * x)
            step = Nx.LinAlg.solve(jacobian, Nx.dot(a, x) + x * x * x - b)
            {x - step, a, b, Nx.reduce_max(Nx.abs(step))}
          end

        {x, a}
      end

    x
  end

  @doc "A tridiagonal system."
  defn thomas({lower, diagonal, upper, side}) do
    n = Nx.size(side)
    {c, d} = {put(upper, 0, upper[0] / diagonal[0]), put(side, 0, side[0] / diagonal[0])}

    {c, d, _, _} =
      while {c, d, lower, diagonal}, i <- 1..(n - 1) do
        pivot = diagonal[i] - lower[i] * c[i - 1]

        {put(c, i, c[i] / pivot), put(d, i, (d[i] - lower[i] * d[i - 1]) / pivot), lower,
         diagonal}
      end

    {x, _} = while {x = d, c}, i <- (n - 2)..0//-1, do: {put(x, i, x[i] - c[i] * x[i + 1]), c}
    x
  end

  @doc "Sweeps of Laplace's equation, in place."
  defn gauss_seidel({start}, opts \\ []) do
    n = Nx.axis_size(start, 0)

    while u = start, _ <- 1..opts[:sweeps] do
      while u, i <- 1..(n - 2) do
        {u, _} =
          while {u, i}, j <- 1..(n - 2) do
            around = u[[i - 1, j]] + u[[i + 1, j]] + u[[i, j - 1]] + u[[i, j + 1]]
            {Nx.put_slice(u, [i, j], Nx.reshape(around / 4, {1, 1})), i}
          end

        u
      end
    end
  end

  defn page_rank({from, to}, opts \\ []) do
    n = opts[:nodes]
    degrees = Nx.indexed_add(zeros(n), Nx.new_axis(from, 1), Nx.broadcast(1.0, from))

    {rank, _} =
      while {rank = zeros(n) + 1 / n, {from, to, degrees}}, _ <- 1..opts[:steps] do
        flow = Nx.indexed_add(zeros(n), Nx.new_axis(to, 1), Nx.take(rank / degrees, from))
        {0.15 / n + 0.85 * flow, {from, to, degrees}}
      end

    rank
  end

  @doc "Tracks a position and a velocity in the plane."
  defn kalman({readings}) do
    steps = Nx.axis_size(readings, 0)

    {track, _, _, _} =
      while {track = Nx.broadcast(0.0, {steps, 4}), x = zeros(4), p = eye(4), readings},
            t <- 0..(steps - 1) do
        f = Nx.tensor([[1, 0, 0.1, 0], [0, 1, 0, 0.1], [0, 0, 1, 0], [0, 0, 0, 1]])
        h = Nx.tensor([[1.0, 0, 0, 0], [0, 1, 0, 0]])
        x = Nx.dot(f, x)
        p = (f |> Nx.dot(p) |> Nx.dot(Nx.transpose(f))) + 0.01 * eye(4)
        s = (h |> Nx.dot(p) |> Nx.dot(Nx.transpose(h))) + 0.25 * eye(2)
        gain = p |> Nx.dot(Nx.transpose(h)) |> Nx.dot(Nx.LinAlg.invert(s))
        x = x + Nx.dot(gain, readings[t] - Nx.dot(h, x))
        p = Nx.dot(eye(4) - Nx.dot(gain, h), p)
        {Nx.put_slice(track, [t, 0], Nx.new_axis(x, 0)), x, p, readings}
      end

    track
  end

  @doc "A low-pass IIR filter of the second order."
  defn biquad({signal}) do
    {out, _, _, _} =
      while {out = signal, s1 = 0.0, s2 = 0.0, signal}, i <- 0..(Nx.size(signal) - 1) do
        x = signal[i]
        y = 0.0675 * x + s1
        {put(out, i, y), 0.135 * x + 1.143 * y + s2, 0.0675 * x - 0.413 * y, signal}
      end

    out
  end

  defn moving_average({signal}) do
    {out, _, _} =
      while {out = signal, mean = 0.0, signal}, i <- 0..(Nx.size(signal) - 1) do
        mean = 0.95 * mean + 0.05 * signal[i]
        {put(out, i, mean), mean, signal}
      end

    out
  end

  @doc "The log density of each point under a Gaussian of its own, less a constant."
  defn tiny_cholesky({factors, points}) do
    l = Nx.LinAlg.cholesky(gram(factors))
    z = Nx.LinAlg.triangular_solve(l, points)
    -Nx.sum(z * z / 2 + Nx.log(Nx.take_diagonal(l)), axes: [1])
  end

  defn tiny_solve({factors, sides}), do: Nx.LinAlg.solve(gram(factors), sides)

  defn tiny_eigh({factors}) do
    {values, _vectors} = Nx.LinAlg.eigh(gram(factors))
    values
  end

  defnp gram(x), do: Nx.dot(x, [2], [0], x, [2], [0]) + eye(Nx.axis_size(x, 1))
  defnp put(x, i, value), do: Nx.put_slice(x, [i], Nx.new_axis(value, 0))
  deftransformp eye(n), do: Nx.eye(n, type: :f32)
  deftransformp zeros(n), do: Nx.broadcast(0.0, {n})
end
