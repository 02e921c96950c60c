"""Embeddings, judged against those that the same model gives the clean samples."""

import copy
from typing import Any, Self

import torch
from torch import Tensor

from torchstress.core.errors import InputError
from torchstress.core.rows import working_dtype
from torchstress.tasks.base import SummedTask

TIE = 1e-5  # copies of one image get embeddings that differ by rounding


class Embedding(SummedTask):
    """Outputs `[N, features]`, with no labels. The gallery is the embeddings of all clean samples.

    "recall_at_1" is the fraction of samples whose nearest neighbour in the gallery, by cosine, is their own clean
    embedding; it falls as the gallery grows. "cosine_drift" is the mean of 1 less the cosine with that embedding.
    """

    name = "embedding"
    metrics = ("recall_at_1", "cosine_drift")
    errors = ("cosine_drift",)
    stops_early = False
    compares_with_clean = True
    _summed = "sums"
    _output_names = ("embedding", "embeddings", "image_embeds", "pooler_output")
    _gallery: Tensor | None = None

    def with_clean(self, outputs: Tensor) -> Self:
        self.check(outputs, outputs, "on clean input")
        task = copy.copy(self)
        task._gallery = _unit(outputs.detach())
        return task

    def targets(self, y: Any, n_samples: int) -> Tensor:
        # Each sample's place in the gallery.
        places = torch.arange(n_samples) if y is None else super().targets(y, n_samples)
        if places.ndim != 1 or places.is_floating_point() or len(places.unique()) < n_samples:
            raise InputError("Embeddings are compared with those of the clean samples. Pass None for the labels.")
        return places.long()

    def _cosines(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """`[B]` each: with the sample's own clean embedding, and with the nearest other one."""
        if self._gallery is None:
            raise InputError("This needs the clean embeddings. Pass task=Embedding().with_clean(model(x)).")
        unit = _unit(outputs)
        self._gallery = self._gallery.to(unit)
        cosines = unit @ self._gallery.T
        return cosines.gather(1, y[:, None])[:, 0], cosines.scatter(1, y[:, None], -1.0).amax(1)

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        own, other = self._cosines(outputs, y)
        return other - own

    def correct(self, outputs: Tensor, y: Tensor) -> Tensor:
        return self.loss(outputs, y) <= TIE

    def statistics(self, outputs: Tensor, y: Tensor) -> dict[str, Tensor]:
        own, other = self._cosines(outputs, y)
        correct, drift = other - own <= TIE, (1 - own).where(own < 1 - 1e-6, 0)
        sums = torch.stack([correct, drift, torch.ones_like(drift)], 1)
        return {"correct": correct, "loss": other - own, "sums": sums}

    def _from_sums(self, name: str, sums: Tensor) -> Tensor:
        return sums[..., self.metrics.index(name)] / sums[..., 2]

    def check_shape(self, outputs: Tensor, y: Tensor) -> None:
        if outputs.ndim < 2 or outputs.shape[1] < 2 or outputs.shape[2:].numel() > 1:
            raise InputError(
                f"The model returned shape {list(outputs.shape)}. Return one vector [N, features] for each sample: "
                "pool its tokens or its feature map."
            )


def _unit(outputs: Tensor) -> Tensor:
    return torch.nn.functional.normalize(outputs.flatten(1).to(working_dtype(outputs)), dim=1)
