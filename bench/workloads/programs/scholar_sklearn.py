"""The tasks of scholar.exs in scikit-learn."""

import numpy as np
from sklearn.cluster import AgglomerativeClustering
from sklearn.isotonic import IsotonicRegression
from sklearn.manifold import TSNE
from sklearn.metrics import silhouette_samples
from sklearn.neighbors import KDTree


def kd_tree(points, queries):
    return KDTree(points).query(points[:queries], k=3)[1][:, 0]


def isotonic_regression(noise):
    x = np.arange(len(noise), dtype=np.float32)
    return IsotonicRegression().fit_transform(x, noise + 8 * x / len(x))


def hierarchical_clustering(points):
    return AgglomerativeClustering(linkage="single", compute_distances=True).fit(points).distances_


def t_sne(noise, labels, centres, steps):
    # Scholar has only the exact method.
    model = TSNE(method="exact", max_iter=steps, learning_rate=50, random_state=1)
    y = model.fit_transform(noise + centres[labels])
    distances = ((y[:, None] - y) ** 2).sum(2)
    np.fill_diagonal(distances, np.inf)
    return (labels[distances.argmin(1)] == labels).mean()


def silhouette(noise, labels, centres):
    return silhouette_samples(noise + centres[labels], labels)
