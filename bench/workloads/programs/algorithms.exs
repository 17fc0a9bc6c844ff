defmodule Bench.Workloads.Algorithms do
  @moduledoc "Dynamic programming, graphs, searches and counting, as in `algorithms_jax.py`."

  import Nx.Defn

  defn edit_distance({a, b}) do
    {row, _, _} =
      while {row = Nx.iota({Nx.size(b) + 1}), a, b}, i <- 0..(Nx.size(a) - 1) do
        {next, _, _, _} =
          while {next = put(row, 0, i + 1), row, letter = a[i], b}, j <- 0..(Nx.size(b) - 1) do
            best = min(min(next[j], row[j + 1]) + 1, row[j] + (letter != b[j]))
            {put(next, j + 1, best), row, letter, b}
          end

        {next, a, b}
      end

    row
  end

  defn knapsack({weights, values}, opts \\ []) do
    {best, _, _} =
      while {best = Nx.broadcast(0, {opts[:capacity] + 1}), weights, values},
            i <- 0..(Nx.size(weights) - 1) do
        room = Nx.iota(Nx.shape(best)) - weights[i]
        taken = Nx.take(best, max(room, 0)) + values[i]
        {Nx.select(room >= 0, max(best, taken), best), weights, values}
      end

    best
  end

  defn viterbi({transitions, emissions, seen}) do
    {steps, states} = {Nx.size(seen), Nx.axis_size(transitions, 0)}
    back = Nx.broadcast(0, {steps, states})

    {score, back, _} =
      while {score = emissions[seen[0]], back, {transitions, emissions, seen}},
            t <- 1..(steps - 1) do
        paths = Nx.new_axis(score, 1) + transitions
        back = Nx.put_slice(back, [t, 0], Nx.argmax(paths, axis: 0, keep_axis: true))

        {Nx.reduce_max(paths, axes: [0]) + emissions[seen[t]], back,
         {transitions, emissions, seen}}
      end

    {path, _} =
      while {path = Nx.broadcast(Nx.argmax(score), {steps}), back}, t <- (steps - 1)..1//-1 do
        {put(path, t - 1, back[[t, path[t]]]), back}
      end

    path
  end

  defn time_warping({a, b}) do
    table = Nx.broadcast(Nx.Constants.infinity(), {Nx.size(a) + 1, Nx.size(b) + 1})

    {table, _, _} =
      while {table = Nx.put_slice(table, [0, 0], Nx.tensor([[0.0]])), a, b}, i <- 1..Nx.size(a) do
        {table, _, _, _} =
          while {table, a, b, i}, j <- 1..Nx.size(b) do
            best = table[[i - 1, j]] |> min(table[[i, j - 1]]) |> min(table[[i - 1, j - 1]])
            {Nx.indexed_put(table, Nx.stack([i, j]), Nx.abs(a[i - 1] - b[j - 1]) + best), a, b, i}
          end

        {table, a, b}
      end

    table[[-1, 1..-1//1]]
  end

  defn floyd_warshall({lengths}) do
    while d = lengths, k <- 0..(Nx.axis_size(lengths, 0) - 1) do
      min(d, Nx.slice_along_axis(d, k, 1, axis: 1) + Nx.slice_along_axis(d, k, 1, axis: 0))
    end
  end

  defn dijkstra({lengths}) do
    n = Nx.axis_size(lengths, 0)
    far = Nx.Constants.infinity()

    {distances, _, _} =
      while {d = put(Nx.broadcast(far, {n}), 0, 0.0), done = Nx.broadcast(Nx.u8(0), {n}),
             lengths},
            _ <- 1..n do
        nearest = Nx.argmin(Nx.select(done, Nx.Constants.infinity(), d))
        {min(d, d[nearest] + lengths[nearest]), put(done, nearest, Nx.u8(1)), lengths}
      end

    distances
  end

  @doc "Joins the ends of each edge, with path halving."
  defn union_find({edges}, opts \\ []) do
    while parents = Nx.iota({opts[:nodes]}), edge <- edges do
      {parents, a} = find(parents, edge[0])
      {parents, b} = find(parents, edge[1])
      put(parents, max(a, b), min(a, b))
    end
  end

  defnp find(parents, node) do
    while {parents, node}, parents[node] != node do
      above = parents[parents[node]]
      {put(parents, node, above), above}
    end
  end

  defn binary_search({gaps, queries}) do
    {places, _, _} =
      while {places = 0 * queries, sorted = Nx.cumulative_sum(gaps), queries},
            i <- 0..(Nx.size(queries) - 1) do
        {low, _, _, _} =
          while {low = 0, high = Nx.size(sorted), sorted, query = queries[i]}, low < high do
            middle = div(low + high, 2)

            if sorted[middle] < query,
              do: {middle + 1, high, sorted, query},
              else: {low, middle, sorted, query}
          end

        {put(places, i, low), sorted, queries}
      end

    places
  end

  defn insertion_sort({unsorted}) do
    while x = unsorted, i <- 1..(Nx.size(unsorted) - 1) do
      {x, j, value} =
        while {x, j = i, value = x[i]}, j > 0 and x[j - 1] > value do
          {put(x, j, x[j - 1]), j - 1, value}
        end

      put(x, j, value)
    end
  end

  defn first_above({x}) do
    {place, _} = while {place = 0, x}, place < Nx.size(x) and x[place] <= 2, do: {place + 1, x}
    place
  end

  @doc "The steps that each number takes to reach 1, by a loop over a vectorized axis."
  defn collatz({starts}) do
    [n, steps] = Nx.broadcast_vectors([Nx.vectorize(starts, :start), 0])

    {_, steps} =
      while {n, steps}, n != 1 do
        {Nx.select(rem(n, 2) == 0, div(n, 2), 3 * n + 1), steps + 1}
      end

    Nx.devectorize(steps, keep_names: false)
  end

  defn branching({start}, opts \\ []) do
    while level = start, _ <- 1..opts[:steps] do
      if level > 1, do: level / 4, else: level + 0.7
    end
  end

  @doc "Copies the first row down to the row `last`, with an update that a `select` guards."
  defn guarded_update({start, last}) do
    {rows, _} =
      while {rows = start, last}, i <- 1..(Nx.axis_size(start, 0) - 1) do
        copied = Nx.put_slice(rows, [i, 0], Nx.new_axis(rows[i - 1], 0))
        {Nx.select(i <= last, copied, rows), last}
      end

    rows
  end

  defn histogram({points}, opts \\ []) do
    bins = Nx.as_type((points + 1) * (opts[:bins] / 2), :s32)
    counts = Nx.broadcast(0, grid(opts[:bins], Nx.axis_size(points, 1)))
    Nx.indexed_add(counts, bins, Nx.broadcast(1, {Nx.axis_size(points, 0)}))
  end

  deftransformp grid(bins, rank), do: Tuple.duplicate(bins, rank)

  defnp put(x, i, value), do: Nx.put_slice(x, [i], Nx.new_axis(value, 0))
end
