defmodule Bench.Workloads.Scholar do
  @moduledoc "Scholar's algorithms. `scholar_sklearn.py` has scikit-learn's for the same tasks."

  import Nx.Defn
  alias Scholar.Manifold.TSNE
  alias Scholar.Neighbors.KDTree

  @doc """
  Builds a tree, and finds the three nearest points to some of its own. Only the first is returned,
  because Scholar's search misses some of the others on every backend.
  """
  defn kd_tree({points}, opts \\ []) do
    tree = KDTree.fit(points, num_neighbors: 3)
    {neighbours, _distances} = KDTree.predict(tree, points[0..(opts[:queries] - 1)])
    neighbours[[.., 0]]
  end

  defn isotonic_regression({noise}) do
    x = Nx.iota(Nx.shape(noise), type: :f32)
    y = noise + 8 * x / Nx.size(x)
    Scholar.Linear.IsotonicRegression.fit(x, y, increasing: true).y_thresholds
  end

  defn hierarchical_clustering({points}),
    do: Scholar.Cluster.Hierarchical.fit(points, linkage: :single).dissimilarities

  @doc "The share of the points whose nearest neighbour in the embedding is of their own cluster."
  defn t_sne({noise, labels, centres}, opts \\ []) do
    x = noise + Nx.take(centres, labels)
    y = TSNE.fit(x, num_iters: opts[:steps], learning_rate: 50, key: Nx.Random.key(1))
    distances = Nx.sum((Nx.new_axis(y, 1) - y) ** 2, axes: [2])
    others = Nx.select(Nx.eye(Nx.shape(distances)), Nx.Constants.infinity(), distances)
    Nx.mean(Nx.take(labels, Nx.argmin(others, axis: 1)) == labels)
  end

  defn silhouette({noise, labels, centres}) do
    x = noise + Nx.take(centres, labels)

    Scholar.Metrics.Clustering.silhouette_samples(x, labels,
      num_clusters: Nx.axis_size(centres, 0)
    )
  end
end
