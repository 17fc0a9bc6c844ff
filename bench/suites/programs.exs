defmodule Bench.Programs do
  @moduledoc """
  The rows and targets for whole programs on the CPU, which are under `workloads/programs/`.
  `size.(full, tiny)` picks a size. At the full ones XLA takes 1 to 15 ms on most.
  """

  import Bench.Row, only: [floats: 1, floats: 2, floats: 3, integers: 2, weights: 1]
  import Bench.Target
  alias Bench.Row

  @spec rows(Bench.Options.t()) :: [Row.t()]
  def rows(%{tiny: tiny?}) do
    size = &if(tiny?, do: &2, else: &1)
    programs = simulations(size) ++ algorithms(size) ++ solvers(size) ++ learning(size)
    rows(programs, :programs, :jax) ++ rows(scholar(size), :scholar, :sklearn)
  end

  @spec targets() :: [Bench.Target.t()]
  def targets do
    warm = fn result, _ -> speedup(result, [:jax]) end
    first = fn result, _ -> speedup(result, [:jax], :first) end

    [
      new("programs against XLA, capped geometric mean", :programs, {:at_least, 1.5}, "x",
        each: warm,
        combine: &capped_mean/1
      ),
      new("the worst program", :programs, {:at_least, 0.7}, "x", each: warm),
      new("first calls against XLA, geometric mean", :programs, {:at_least, 5}, "x",
        each: first,
        combine: &geometric_mean/1
      )
    ]
  end

  # Fields that `Bench.Row` lacks are the workload's options.
  defp rows(table, group, peer) do
    for {name, workload, inputs, fields} <- table do
      {fields, options} = Keyword.split(fields, Map.keys(%Row{}))
      common = [options: Map.new(options), group: group, mode: :program, sides: [:rexla, peer]]
      Row.new(name, workload, inputs, common ++ fields)
    end
  end

  defp simulations(size) do
    bodies = fn n, type ->
      [floats([n, 3], type), floats([n, 3], type), floats([n], type, centre: 0.5, spread: 0.25)]
    end

    seed = integers([], 7..7)
    square = &List.duplicate(size.(&1, 9), 2)

    [
      {"n-body, 5 bodies", :n_body, bodies.(5, :f64),
       steps: size.(20_000, 9), type: :f64, stages: 1024},
      {"n-body, 128 bodies", :n_body, bodies.(size.(128, 9), :f32), steps: size.(100, 9)},
      {"Ising model", :ising, [integers(square.(32), 0..1), seed],
       steps: size.(6000, 30), check: :exact},
      {"Metropolis chain", :metropolis, [floats([2]), seed], steps: size.(4000, 9), stages: 4},
      {"Lorenz by Runge-Kutta", :lorenz, [floats([3], :f64)],
       steps: size.(50_000, 9), type: :f64, stages: 1024},
      {"Van der Pol, adaptive steps", :van_der_pol, [floats([2], :f64)],
       until: size.(100, 1), type: :f64, stages: 1024},
      {"heat stencil", :heat, [floats(square.(128))], steps: size.(500, 9)},
      {"game of life", :life, [integers(square.(64), 0..1)], steps: size.(300, 3), check: :exact},
      {"Mandelbrot", :mandelbrot, [floats([2], :f32, spread: 0.01)],
       side: size.(192, 9), steps: size.(64, 9), stages: 256},
      {"Monte Carlo pricing", :asian_option,
       [floats([8], :f32, centre: 100.0, spread: 9.0), seed],
       paths: size.(4096, 10), steps: size.(128, 8)}
    ]
  end

  defp algorithms(size) do
    line = &[size.(&1, 19)]
    lengths = &floats(List.duplicate(size.(&1, 9), 2), :f32, centre: 1.0)
    nodes = size.(30_000, 19)

    table = [
      {"edit distance", :edit_distance, List.duplicate(integers(line.(600), 0..3), 2), []},
      {"knapsack", :knapsack, [integers(line.(2000), 1..50), integers(line.(2000), 1..99)],
       capacity: size.(2000, 99)},
      {"Viterbi", :viterbi, [floats([16, 16]), floats([32, 16]), integers(line.(16_000), 0..31)],
       []},
      {"dynamic time warping", :time_warping, List.duplicate(floats(line.(400)), 2), []},
      {"Floyd-Warshall", :floyd_warshall, [lengths.(256)], []},
      {"Dijkstra", :dijkstra, [lengths.(1000)], []},
      {"union-find", :union_find, [integers(line.(60_000) ++ [2], 0..(nodes - 1))], nodes: nodes},
      {"binary search", :binary_search,
       [integers(line.(100_000), 1..9), integers(line.(10_000), 0..size.(500_000, 99))], []},
      {"insertion sort", :insertion_sort, [floats(line.(1500))], []},
      {"linear search", :first_above, [floats(line.(1_500_000))], []},
      {"Collatz, vectorized", :collatz, [integers(line.(12_000), 1..9999)], []},
      {"a loop with one branch", :branching, [floats([])], steps: size.(800_000, 9)},
      {"guarded update", :guarded_update,
       [floats(line.(4000) ++ [100]), integers([], size.(3000..3000, 9..9))], []},
      {"histogram", :histogram, [floats(line.(2_000_000) ++ [1])], bins: 256},
      {"histogram in two dimensions", :histogram, [floats(line.(1_000_000) ++ [2])], bins: 64}
    ]

    for {name, workload, inputs, fields} <- table,
        do: {name, workload, inputs, [check: :exact] ++ fields}
  end

  defp solvers(size) do
    line = &[size.(&1, 19)]
    {unknowns, nodes, band} = {size.(150, 9), size.(2000, 5), floats(line.(200_000))}
    batch = &floats(line.(10_000) ++ &1)

    [
      {"conjugate gradients, 150 unknowns", :conjugate_gradients,
       [floats([unknowns, unknowns], :f32, diagonal: 21), floats([size.(32, 2), unknowns])], []},
      {"Newton on Kepler's equation", :kepler, [floats(line.(20_000), :f32, spread: 3.0)], []},
      {"Newton on 8 unknowns", :newton_system,
       [floats([8, 8], :f32, diagonal: 6), floats(line.(500) ++ [8], :f32, spread: 4.0)], []},
      {"Thomas algorithm", :thomas, [band, %{band | centre: 4.0}, band, band], []},
      {"Gauss-Seidel", :gauss_seidel, [floats(line.(64) ++ line.(64))], sweeps: size.(50, 2)},
      {"PageRank", :page_rank, List.duplicate(integers(line.(20_000), 0..(nodes - 1)), 2),
       nodes: nodes, steps: size.(50, 3)},
      {"Kalman filter", :kalman, [floats(line.(2000) ++ [2])], []},
      {"IIR filter", :biquad, [floats(line.(300_000))], []},
      {"moving average", :moving_average, [floats(line.(800_000))], []},
      {"Cholesky of 4x4 matrices", :tiny_cholesky, [batch.([4, 4]), batch.([4])], []},
      {"solve of 3x3 systems", :tiny_solve, [batch.([3, 3]), batch.([3])], []},
      {"eigenvalues of 3x3 matrices", :tiny_eigh, [batch.([3, 3])], []}
    ]
  end

  defp learning(size) do
    line = &[size.(&1, 19)]
    lstm = [weights([16, 128]), weights([32, 128]), floats([128])]

    [
      {"k-means", :k_means, clusters(size.(4000, 19), 8, 10), steps: size.(20, 2)},
      {"LSTM of width 32", :lstm, [floats(line.(4000) ++ [1, 16]) | lstm], []},
      {"LSTM of width 32, batch 16", :lstm, [floats(line.(500) ++ [16, 16]) | lstm], []},
      {"gradient of an RNN", :rnn_gradient,
       [floats(line.(300) ++ [8, 16]), weights([16, 32]), weights([32, 32])], []},
      {"logistic regression", :logistic_regression,
       [floats(line.(500) ++ [20]), integers(line.(500), 0..1)], steps: size.(1000, 3)},
      {"an epoch of Adam", :adam_epoch,
       [floats(line.(300) ++ [32, 16]), floats(line.(300) ++ [32, 1])] ++
         [weights([16, 64]), weights([64, 1])], stages: 4}
    ]
  end

  # The two t-SNEs optimise differently, so only the quality of their embeddings is compared.
  defp scholar(size) do
    [
      {"Scholar's KD-tree", :kd_tree, [floats([size.(4000, 19), 3])],
       queries: size.(200, 9), check: :exact},
      {"Scholar's isotonic regression", :isotonic_regression, [floats([size.(10_000, 19)])], []},
      {"Scholar's hierarchical clustering", :hierarchical_clustering,
       [floats([size.(500, 19), 8])], []},
      {"Scholar's t-SNE", :t_sne, clusters(size.(200, 60), 10, 4),
       steps: 300, check: :distribution},
      {"Scholar's silhouette", :silhouette, clusters(size.(3000, 40), 8, 5), []}
    ]
  end

  defp clusters(points, features, count) do
    centres = floats([count, features], :f32, spread: 4.0)
    [floats([points, features]), integers([points], 0..(count - 1)), centres]
  end
end
