"""`sweep`: one model over transforms x intensities."""

import os
from collections.abc import Callable, Iterable
from typing import Any

import torch

from torchstress.attacks.base import Attack
from torchstress.core.norms import Norm
from torchstress.probing.sweeps.plan import SweepPlan
from torchstress.probing.sweeps.result import SweepResult
from torchstress.runtime.adapters.normalization import Statistics
from torchstress.runtime.cost import Budget
from torchstress.runtime.engine import Model
from torchstress.runtime.progress import Progress
from torchstress.runtime.study import Options
from torchstress.tasks.base import Task


def sweep(
    model: Model,
    x: Any,
    y: Any = None,
    transforms: Any = None,
    intensities: Iterable[float] | None = None,
    *,
    attack: str | Attack | None = None,
    eps: float | None = None,
    eps_fn: Callable[[float], float] | None = None,
    norm: str | Norm | None = None,
    task: str | Task | None = None,
    normalized_with: Statistics | None = None,
    sample_rate: int | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    name: str = "model",
    checkpoint_dir: str | os.PathLike[str] | None = None,
    shard_size: int | None = None,
    distributed: bool | None = None,
    verbose: bool = False,
    budget: Budget | None = None,
    confirm: bool = False,
    cuda_graph: bool = False,
) -> SweepResult:
    """Measure `model` under every transform at every intensity.

    Args:
        model: A module or function from inputs `[B, ...]` to outputs `[B, ...]`.
        x: Images `[N, C, H, W]` as floats in [0, 1] or as uint8, not normalised; other inputs `[N, ...]`; or a
            Dataset or DataLoader, which is streamed.
        y: Targets `[N, ...]`, unless the data set yields them. For samples without labels, "predicted": the sweep
            then measures agreement with the model's clean prediction.
        transforms: A list or dict of transforms or their names. By default blur, noise, brightness and lowlight.
            "imagenet-c", "cifar-c" and "coco-c" are the 15 common corruptions: see `SweepResult.corruption_summary`.
        intensities: Numbers from 0 to 1. By default 0, 0.2, ..., 1.
        attack: A name or an `Attack`. It follows the transform, and stays within eps of the transformed input.
        eps: The attack's radius at intensity 1, in input units; it grows with the intensity. By default the attack's.
        eps_fn: The radius as any other function of the intensity.
        norm: A name or a `Norm`. By default Linf, or that of the `Attack`.
        task: A name or a `Task`, which says what the outputs mean. By default classification.
        normalized_with: `(mean, std)`, if the images arrive normalised and the model expects them so. Transforms and
            eps still apply to pixels in [0, 1].
        sample_rate: In hertz, for sound `[N, T]`, `[N, C, T]` or a list of clips of any lengths. An attack on it has
            no bounds unless it states them, and by default the norm `torchstress.audio.SNR(30)`.
        batch_size: Samples per model call. By default as many as fit.
        seed: Decides the transforms' noise and the attack's starts.
        device: Where to run. By default a GPU, if there is one.
        name: The model's name in the result.
        checkpoint_dir: A folder for finished shards, from which an interrupted run resumes.
        shard_size: Samples per shard.
        distributed: Whether to share the work with the other processes. By default, only under `torchrun`.
        verbose: Whether to print an estimate and a progress bar.
        budget: A limit on the estimated time and cost. By default there is none.
        confirm: Run even above the budget.
        cuda_graph: Whether gradient searches replay the model's passes on small batches as CUDA graphs.

    Returns:
        The per-sample results `[transform, intensity, N]`, and their metrics.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
        >>> sweep(model, torch.rand(5, 1, 8, 8), torch.arange(5), ["blur", "fog"], [0, 0.5, 1]).accuracy.shape
        torch.Size([2, 3])
    """
    options = Options(
        device=device,
        seed=seed,
        batch_size=batch_size,
        checkpoint_dir=checkpoint_dir,
        shard_size=shard_size,
        distributed=distributed,
        verbose=verbose,
        budget=budget,
        confirm=confirm,
        cuda_graph=cuda_graph,
    )
    with torch.inference_mode(False), Progress() as progress:
        plan = SweepPlan(
            x,
            y,
            options,
            transforms=transforms,
            levels=intensities,
            attack=attack,
            eps=eps,
            eps_fn=eps_fn,
            norm=norm,
            task=task,
            normalized_with=normalized_with,
            sample_rate=sample_rate,
        ).for_model(model)
        with plan.study(name, model) as study:
            size = plan.setup.shard_size(study)
            merged = study.run(plan.samples, plan.jobs(study.engine), shard_size=size, progress=progress)
        return plan.result(study, merged)
