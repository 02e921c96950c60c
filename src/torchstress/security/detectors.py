"""Finding poisoned training rows in a model's representation of them."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchstress.core import checks
from torchstress.core.errors import InputError, require
from torchstress.runtime.engine import Engine
from torchstress.tabular.encoding import as_label_array, distinct_labels, encode, with_nan

_COMPONENTS = 10
_FEWEST_ROWS = 12
_SILHOUETTE_ROWS = 1000
_OVERSHOOT = 1.5
_SHRINKAGE = 0.01
# A spread estimated from fewer rows than this is mostly noise, which whitening would magnify.
_ROWS_PER_FEATURE = 10
_CLEAR_GAP = 2.0
# The share of a class that may be mere outliers.
_WILD = 0.02
_LEANS_AWAY = -0.25


def activation_clustering(activations: Any, y: Any, *, min_silhouette: float = 0.3, seed: int = 0) -> Tensor:
    """Flag the smaller cluster of each class that falls into two (Chen et al., 2018, arXiv:1811.03728).

    A class is clustered on its ten principal axes, as in the paper. A split counts where it is clear, or where its
    smaller side lies nearer to another class than to its own. A second split may add to the paper's: one after
    whitening or, where the paper's finds no more than a few wild rows, one without the wildest values.

    Args:
        activations: A representation `[N, ...]` of the training rows.
        y: Their labels `[N]`, of any type.
        min_silhouette: The silhouette from which a split is clear.
        seed: For k-means.

    Returns:
        A mask `[N]` of the suspect rows.
    """
    suspect, points = torch.zeros(len(y), dtype=torch.bool), _points(activations)
    for group in _classes(points, y, 0.005):
        own = points[group.rows]
        split = partial(_smaller_cluster, towards=group.towards_others, seed=seed)
        plain = split(_on_principal_axes(own - own.mean(0)), min_silhouette)
        further = [] if group.whitened is None else [split(group.whitened, min_silhouette)]
        if plain.sum() < _WILD * len(own):  # skewed features nearly always split, so this needs more proof
            further.append(split(_on_principal_axes(group.centred), 2 * min_silhouette))
        # Poison comes from another class, so a cluster that leans away from all of them is the class's own variety.
        further = [rows for rows in further if rows.any() and group.towards_others[rows].mean(0).max() > _LEANS_AWAY]
        suspect[group.rows[plain | further[0] if further else plain]] = True
    return suspect


def _smaller_cluster(axes: Tensor, min_silhouette: float, *, towards: Tensor, seed: int) -> Tensor:
    """A mask of the smaller side of 2-means, which is empty unless the split counts."""
    clustering, metrics = require("sklearn.cluster", "security"), require("sklearn.metrics", "security")
    nothing = torch.zeros(len(axes), dtype=torch.bool)
    if len(axes) < _FEWEST_ROWS or not np.ptp(points := axes.numpy()):
        return nothing
    cluster = clustering.KMeans(2, n_init=5, random_state=seed).fit_predict(points).astype(bool)
    smaller = cluster if cluster.mean() < 0.5 else ~cluster
    if not smaller.any():
        return nothing
    # Every k-th row of each cluster, so that a small one is never missed.
    stride = math.ceil(len(points) / _SILHOUETTE_ROWS)
    kept = np.concatenate([smaller.nonzero()[0][::stride], (~smaller).nonzero()[0][::stride]])
    is_foreign = towards[smaller].mean(0).max() > 0.5
    counts = is_foreign or metrics.silhouette_score(points[kept], smaller[kept]) >= min_silhouette
    return torch.from_numpy(smaller) if counts else nothing


def spectral_signatures(activations: Any, y: Any, *, expected_rate: float) -> Tensor:
    """Flag the rows furthest out along their class's top singular vector (Tran, Li and Madry, 2018, arXiv:1811.00636).

    The poisoned class is not known, so all classes are ranked together. Two things are added to the paper's score.
    Relabelled rows still resemble the class that they came from, so the distance towards another class counts too.
    And a group that stands clearly apart once the class is whitened comes first.

    Args:
        activations: A representation `[N, ...]` of the training rows.
        y: Their labels `[N]`, of any type.
        expected_rate: The fraction of all rows that may be poisoned. 1.5 times as many are flagged.

    Returns:
        A mask `[N]` of the suspect rows.
    """
    rate = checks.as_number(expected_rate, "expected_rate", 0, 1)
    score = torch.zeros(len(y), dtype=torch.float64)
    points = _points(activations)
    for group in _classes(points, y, min(rate, 0.2) / 2):
        outlying = _on_principal_axes(points[group.rows] - points[group.rows].mean(0))[:, 0]
        score[group.rows] = _standardised(outlying).abs() + _standardised(group.towards_others).amax(1)
        if group.whitened is not None:
            score[group.rows] += 1e3 * _gap_of_outliers(group.whitened[:, 0], round(rate * len(y)))
    suspect = torch.zeros(len(y), dtype=torch.bool)
    suspect[score.argsort(descending=True, stable=True)[: math.ceil(_OVERSHOOT * rate * len(y) - 1e-9)]] = True
    return suspect


def _standardised(values: Tensor) -> Tensor:
    return values / values.std(0, correction=0).clamp_min(1e-30)


def _gap_of_outliers(values: Tensor, count: int) -> Tensor:
    """For about `count` values that stand clearly apart, how far, in multiples of the others' spread; else 0."""
    if (count := min(count, len(values) // 3)) < 1:
        return torch.zeros_like(values)
    values = values * values.pow(3).sum().sign()
    ordered = values.sort(descending=True).values
    rest = ordered[math.ceil(_OVERSHOOT * count) :]
    middle, edge, group = rest.median(), rest.quantile(0.98), ordered[int(0.7 * count)]
    gap = (group - middle) / (edge - middle).clamp_min(1e-6 * values.std() + 1e-30)
    return (gap >= _CLEAR_GAP) * (values > (edge + group) / 2) * gap


class _Class(NamedTuple):
    rows: Tensor
    centred: Tensor
    whitened: Tensor | None
    """Its principal axes after whitening by the others' spread: in a narrow layer its own variety hides a trigger."""
    towards_others: Tensor
    """`[rows, other classes]`: 0 at the class's own mean, and 1 at the other's."""


def _points(activations: Any) -> Tensor:
    points = with_nan(encode(activations)[0].cpu().flatten(1).double())
    return (points - points.nanmean(0)).nan_to_num(0.0)


def _classes(points: Tensor, y: Any, tail: float) -> list[_Class]:
    """Each feature is first cut off at its quantiles `tail` and `1 - tail`, so that a few wild rows decide no axis."""
    ordered, cut = points.sort(0).values, int(tail * len(points))
    clipped = points.clamp(ordered[cut], ordered[-1 - cut])
    points = clipped * points.std(0, correction=0) / clipped.std(0, correction=0).clamp_min(1e-30)
    points = points.masked_fill(ordered[cut] == ordered[-1 - cut], 0.0)
    labels = as_label_array(y, len(points))
    members = [torch.from_numpy((labels == label).nonzero()[0]) for label in distinct_labels(labels)]
    means = torch.stack([points[rows].mean(0) for rows in members])
    centred = [points[rows] - mean for rows, mean in zip(members, means, strict=True)]
    pooled, sizes, found = torch.cat(centred), torch.tensor([len(rows) for rows in members]), []
    scatter = pooled.T @ pooled if len(points) >= _ROWS_PER_FEATURE * points.shape[1] else None
    for at, (rows, own) in enumerate(zip(members, centred, strict=True)):
        whitened = None
        if scatter is not None and (others := len(points) - len(rows)) >= _ROWS_PER_FEATURE * points.shape[1]:
            floor = _SHRINKAGE * scatter.diagonal().mean().clamp_min(1e-30) / len(points)
            root = torch.linalg.cholesky((scatter - own.T @ own) / others + floor * torch.eye(len(scatter)))
            whitened = _on_principal_axes(torch.linalg.solve_triangular(root, own.T, upper=False).T)
        others_at = [other for other in range(len(means)) if other != at] or [at]
        ways = means[others_at] - means[at]
        # Two means that differ by no more than chance show no way.
        noise = pooled.square().sum(1).mean() * (1 / len(rows) + 1 / sizes[others_at])
        ways = ways * (ways.square().sum(1) > 4 * noise)[:, None]
        towards = own @ ways.T / ways.square().sum(1).clamp_min(1e-30)
        found.append(_Class(rows, own, whitened, towards))
    return found


def _on_principal_axes(centred: Tensor) -> Tensor:
    left, spread, _ = torch.linalg.svd(centred, full_matrices=False)
    return (left * spread)[:, :_COMPONENTS]


def representation(model: Any, x: Any) -> tuple[Tensor, str]:
    """The last hidden layer of a torch module; for any other model, the standardised features. And which it is."""
    rows = encode(x)[0]
    layers = (
        [layer for layer in model.modules() if isinstance(layer, nn.Linear)] if isinstance(model, nn.Module) else []
    )
    if not layers:
        rows = _points(rows)
        return rows / rows.std(0).clamp_min(1e-12), "standardised features"
    seen: list[Tensor] = []

    def hidden(chunk: slice) -> Tensor:
        engine(rows[chunk].to(engine.device))
        if not seen or len(seen[-1]) != chunk.stop - chunk.start:
            raise InputError("The model has no last linear layer with one input per row. Pass represent=.")
        return seen.pop().flatten(1).cpu()

    def keep(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        seen[:] = [inputs[0]]  # the layer that runs last is the head, in whatever order they were defined

    hooks = [layer.register_forward_pre_hook(keep) for layer in layers]
    try:
        with Engine(model) as engine:
            return engine.map(len(rows), hidden, rows.shape[1:].numel()), "the last hidden layer"
    finally:
        for hook in hooks:
            hook.remove()
