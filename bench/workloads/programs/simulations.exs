defmodule Bench.Workloads.Simulations do
  @moduledoc "Simulations and integrators, as in `simulations_jax.py`."

  import Nx.Defn

  defn n_body({x, v, mass}, opts \\ []) do
    {x, v, _} =
      while {x, v, mass}, _ <- 1..opts[:steps] do
        offset = Nx.new_axis(x, 0) - Nx.new_axis(x, 1)
        inverse = Nx.rsqrt(Nx.sum(offset * offset, axes: [2]) + 0.0625)
        pull = Nx.sum(offset * Nx.new_axis(mass * inverse ** 3, 2), axes: [1])
        v = v + pull / 8192
        {x + v / 8192, v, mass}
      end

    {x, v}
  end

  @doc "Metropolis updates of one spin at a time."
  defn ising({bits, seed}, opts \\ []) do
    n = Nx.axis_size(bits, 0)

    {spins, _} =
      while {spins = 2 * bits - 1, key = key(seed)}, _ <- 1..opts[:steps] do
        {u, key} = Nx.Random.uniform(key, shape: {3})
        {i, j} = {Nx.as_type(u[0] * n, :s32), Nx.as_type(u[1] * n, :s32)}

        around =
          spins[[rem(i + 1, n), j]] + spins[[rem(i + n - 1, n), j]] +
            spins[[i, rem(j + 1, n)]] + spins[[i, rem(j + n - 1, n)]]

        spin = spins[[i, j]]
        spin = Nx.select(u[2] < Nx.exp(-0.8 * spin * around), -spin, spin)
        {Nx.indexed_put(spins, Nx.stack([i, j]), spin), key}
      end

    spins
  end

  @doc "A random-walk Metropolis chain in a double well."
  defn metropolis({start, seed}, opts \\ []) do
    chain = Nx.broadcast(0.0, {opts[:steps], 2})

    {chain, _, _} =
      while {chain, x = start, key = key(seed)}, i <- 0..(opts[:steps] - 1) do
        {step, key} = Nx.Random.normal(key, shape: {2})
        {u, key} = Nx.Random.uniform(key)
        proposal = x + 0.5 * step
        x = if Nx.log(u) < energy(x) - energy(proposal), do: proposal, else: x
        {Nx.put_slice(chain, [i, 0], Nx.new_axis(x, 0)), x, key}
      end

    chain
  end

  defnp energy(x), do: Nx.sum((x * x - 1) ** 2)

  @doc "Lorenz's system, by the classical Runge-Kutta method."
  defn lorenz({start}, opts \\ []) do
    h = 1 / 8192

    while y = start, _ <- 1..opts[:steps] do
      k1 = lorenz_rate(y)
      k2 = lorenz_rate(y + h / 2 * k1)
      k3 = lorenz_rate(y + h / 2 * k2)
      k4 = lorenz_rate(y + h * k3)
      y + h * (k1 + 2 * k2 + 2 * k3 + k4) / 6
    end
  end

  defnp lorenz_rate(y),
    do: Nx.stack([10 * (y[1] - y[0]), y[0] * (28 - y[2]) - y[1], y[0] * y[1] - 8 * y[2] / 3])

  @doc "Van der Pol's oscillator, by the adaptive method of Bogacki and Shampine."
  defn van_der_pol({start}, opts \\ []) do
    {y, _, _, steps} =
      while {y = start, t = Nx.f64(0), h = Nx.f64(0.125), steps = 0}, t < opts[:until] do
        h = min(h, opts[:until] - t)
        k1 = oscillator_rate(y)
        k2 = oscillator_rate(y + h * k1 / 2)
        k3 = oscillator_rate(y + 3 * h * k2 / 4)
        next = y + h * (2 * k1 + 3 * k2 + 4 * k3) / 9
        k4 = oscillator_rate(next)
        error = Nx.LinAlg.norm(h * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * k4) / 72) * 16_777_216
        {y, t} = if error <= 1, do: {next, t + h}, else: {y, t}
        {y, t, h * Nx.clip(0.875 / Nx.cbrt(error), 0.25, 4), steps + 1}
      end

    {y, steps}
  end

  defnp oscillator_rate(y), do: Nx.stack([y[1], 2 * (1 - y[0] * y[0]) * y[1] - y[0]])

  defn heat({start}, opts \\ []) do
    while u = start, _ <- 1..opts[:steps] do
      middle = u[[1..-2//1, 1..-2//1]]

      around =
        u[[0..-3//1, 1..-2//1]] + u[[2..-1//1, 1..-2//1]] +
          u[[1..-2//1, 0..-3//1]] + u[[1..-2//1, 2..-1//1]]

      Nx.put_slice(u, [1, 1], middle + 0.2 * (around - 4 * middle))
    end
  end

  defn life({start}, opts \\ []) do
    while board = start, _ <- 1..opts[:steps] do
      around = Nx.window_sum(board, {3, 3}, padding: :same) - board
      Nx.as_type(around == 3 or (board == 1 and around == 2), :s32)
    end
  end

  @doc "The mean escape time of each row. Rounding decides that of a point near the boundary."
  defn mandelbrot({corner}, opts \\ []) do
    shape = {opts[:side], opts[:side]}
    step = 3 / opts[:side]
    re = corner[0] - 2 + step * Nx.iota(shape, axis: 1)
    c = Nx.complex(re, corner[1] - 1.5 + step * Nx.iota(shape, axis: 0))

    {counts, _, _} =
      while {counts = Nx.broadcast(0, shape), z = c, c}, _ <- 1..opts[:steps] do
        inside = Nx.abs(z) <= 2
        {counts + inside, Nx.select(inside, z * z + c, z), c}
      end

    Nx.mean(counts, axes: [1])
  end

  @doc "The prices of Asian calls, by Monte Carlo."
  defn asian_option({strikes, seed}, opts \\ []) do
    dt = 1 / opts[:steps]
    price = Nx.broadcast(100.0, {opts[:paths]})

    {total, _, _} =
      while {total = 0 * price, price, key = key(seed)}, _ <- 1..opts[:steps] do
        {z, key} = Nx.Random.normal(key, shape: {opts[:paths]})
        price = price * Nx.exp(0.03 * dt + 0.2 * Nx.sqrt(dt) * z)
        {total + price, price, key}
      end

    Nx.mean(max(total * dt - Nx.new_axis(strikes, 1), 0), axes: [1]) * Nx.exp(-0.05)
  end

  defnp key(seed), do: Nx.Random.key(Nx.as_type(seed, :s64))
end
