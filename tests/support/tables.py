"""Made-up feature tables and URL strings. The URLs use reserved example domains and are never fetched."""

from urllib.parse import urlsplit

import numpy as np
import pandas as pd
import torch
from torch import nn


def linear_task(n=120, width=12, seed=0):
    """Rows in [0, 1], labels of which a few are wrong, and the weights and bias of the rule behind them."""
    rng = np.random.default_rng(seed)
    x, weights = rng.random((n, width)), rng.normal(size=width)
    bias = -0.5 * weights.sum()
    return x, ((x @ weights + bias > 0) ^ (rng.random(n) < 0.05)).astype(int), weights, bias


def file_table(n=300, seed=0):
    """Columns of every kind, on very different scales, and string labels."""
    rng = np.random.default_rng(seed)
    bad = rng.random(n) < 0.45
    table = pd.DataFrame(
        {
            "size": 2**40 + rng.integers(0, 10_000, n) + 4000 * bad,
            "entropy": np.clip(rng.normal(5 + 1.5 * bad, 0.7), 0, 8),
            "sections": rng.poisson(4 + 3 * bad),
            "imports": rng.poisson(60 - 15 * bad),
            "signed": rng.random(n) < np.where(bad, 0.2, 0.7),
        }
    )
    return table, np.where(bad, "malware", "benign")


def dated_table(n=800, seed=0):
    """Two years in which the positives move towards the negatives, from the second year on."""
    rng = np.random.default_rng(seed)
    days, y = np.sort(rng.integers(0, 730, n)), (rng.random(n) < 0.3).astype(int)
    moved = np.clip(days - 365, 0, None) / 365
    table = pd.DataFrame({"a": rng.normal(4 * y * (1 - moved)), "b": rng.normal(4 * y * moved)}).round(4)
    return table, y, pd.Timestamp("2021-01-01") + pd.to_timedelta(days, "D")


def url_features(url):
    parts = urlsplit(url)
    return {"hyphens": parts.netloc.count("-"), "https": parts.scheme == "https", "depth": parts.path.count("/")}


def url_detector(table):
    """A score above 0 flags the URL."""
    return (table["hyphens"] - 1.5 * table["https"] - 0.4 * table["depth"] - 0.1).to_numpy()


URL_MANIPULATIONS = {
    "https": lambda url: url.replace("http://", "https://"),
    "drop hyphen": lambda url: url.replace("-", "", 1),
    "add folder": lambda url: url + "/a",
    "leave the domain": lambda url: "https://example.org/",
}


def stays_on_the_domain(url):
    return urlsplit(url).netloc.endswith(".example.com")


def train_small_network(x, y, epochs=12):
    model = nn.Sequential(nn.Flatten(), nn.Linear(x[0].numel(), 64), nn.ReLU(), nn.Linear(64, 10))
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(64):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimiser.step()
    return model


def plain_clustering(points, y):
    """Chen et al. (2018) in scikit-learn: the smaller side of 2-means on each class's ten principal axes."""
    from sklearn.cluster import KMeans
    from sklearn.decomposition import PCA

    flagged = np.zeros(len(y), bool)
    for label in np.unique(y):
        axes = PCA(10, svd_solver="full").fit_transform(points[y == label])
        cluster = KMeans(2, n_init=5, random_state=0).fit_predict(axes).astype(bool)
        flagged[y == label] = cluster if cluster.mean() < 0.5 else ~cluster
    return flagged
