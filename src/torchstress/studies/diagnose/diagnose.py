"""`diagnose`: can an attack's figure for this model be trusted?"""

from dataclasses import asdict
from typing import Any

import torch

from torchstress.attacks.base import Attack
from torchstress.attacks.registry import as_attack
from torchstress.core import checks
from torchstress.core.errors import InputError
from torchstress.core.provenance import provenance
from torchstress.runtime.adapters.normalization import Statistics, as_normalization, recorded, undoing
from torchstress.runtime.checks.model import on_device
from torchstress.runtime.checks.outcome import Outcome, findings_of
from torchstress.runtime.checks.rows import from_samples, spaced
from torchstress.runtime.engine import Engine, Model
from torchstress.runtime.fingerprint import weights_hash
from torchstress.runtime.isolation import private_rng
from torchstress.runtime.placement import CPU, data_device
from torchstress.runtime.samples import Samples
from torchstress.studies.diagnose import attack_checks
from torchstress.studies.diagnose.result import Diagnosis
from torchstress.studies.diagnose.subject import check_subject, make_subject
from torchstress.tasks.registry import CLASSIFICATION
from torchstress.threats.norms import Norm
from torchstress.threats.threat import Threat

_GRADIENT_CODES = ("zero-gradients", "non-finite-gradients", "misleading-gradients")
_BLOCKERS = {
    "no-gradients": "The model has no gradient.",
    "randomised-model": "Attacks cannot be compared on random outputs. Wrap the model in EoT and diagnose again.",
    "stateful-model": "Attacks cannot be compared while one call affects the next.",
    "batch-dependent": "Attacks cannot be compared while samples affect one another.",
}


def diagnose(
    model: Model,
    x: Any,
    y: Any = None,
    eps: float | None = None,
    *,
    norm: str | Norm | None = None,
    bounds: tuple[float, float] | None = (0.0, 1.0),
    attack: str | Attack | None = None,
    n_samples: int = 64,
    queries: int = 300,
    batch_size: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    name: str = "model",
    normalized_with: Statistics | None = None,
) -> Diagnosis:
    """Look for the known ways in which an attack overstates the robustness of `model`.

    The checks follow Athalye et al. (ICML 2018) on obfuscated gradients. They attack the model's own predictions.

    Args:
        model: A module or function from inputs `[B, ...]` to logits `[B, classes]`.
        x: Inputs `[N, ...]` (images in [0, 1], or uint8), or a Dataset or DataLoader.
        y: Class indices `[N]`, unless the data set yields them.
        eps: The radius in input units. By default 8/255, or 0.5 in L2.
        norm: A name or a `Norm`. By default Linf.
        bounds: The range `(low, high)` of valid inputs, or None.
        attack: A name or an `Attack`, whose settings are then checked too. An `Attack` brings its own norm, bounds and
            eps.
        n_samples: How many evenly spaced samples are used.
        queries: The black-box budget for each of the robust samples that came closest to being fooled.
        batch_size: Samples per model call. By default as many as fit.
        seed: Decides the random starts and queries.
        device: Where to run. By default a GPU, if there is one.
        name: The model's name in the result.
        normalized_with: `(mean, std)`, if the images arrive normalised and the model expects them so. eps still applies
            to pixels in [0, 1].

    Returns:
        The outcome of each check. `findings` is empty where nothing is suspect.

    Examples:
        >>> model, x = torch.nn.Linear(4, 3), torch.rand(20, 4)
        >>> diagnose(model, x, model(x).argmax(1)).findings
        ()
        >>> diagnose(lambda rows: model(rows.detach()), x, model(x).argmax(1)).findings[0].code
        'no-gradients'
    """
    seed, queries = checks.as_count(seed, "seed", 0), checks.as_count(queries, "queries")
    attack, threat, eps = resolve_attack(attack, eps, norm, bounds, seed)
    normalization = as_normalization(normalized_with, attack)
    with torch.inference_mode(False), private_rng(CPU, seed):
        home, n_samples = data_device(x), checks.as_count(n_samples, "n_samples")
        samples = Samples(x, y, prepare=undoing(normalization, lambda rows: checks.as_rows(rows, threat.bounds)))
        with Engine(model, device=device or "auto", default_device=home, batch_size=batch_size, seed=seed) as engine:
            engine.expect(CLASSIFICATION, normalization)
            draw = on_device(engine, from_samples(samples, throughout=True))
            x, y = draw(n_samples)
            subject = make_subject(engine, x, y, threat, eps)
            outcomes = check_subject(subject, y, draw, attack, eps)
            contest = attack_checks.Contest(subject, attack, queries)
            blocker = next((_BLOCKERS[o.code] for o in outcomes if o.failed and o.code in _BLOCKERS), None)
            outcomes += [] if blocker else contest.run()
    done = {outcome.code for outcome in outcomes}
    every = (*_GRADIENT_CODES, *attack_checks.CODES, "non-finite-outputs")
    outcomes += [Outcome(code, "not run", blocker or "") for code in every if code not in done]
    # What the user's attack reported of itself counts as much as a check of ours.
    said = {finding.code: finding for finding in contest.findings}
    outcomes = [
        Outcome(o.code, "failed", said[o.code].evidence, said[o.code].mend) if o.code in said and not o.failed else o
        for o in outcomes
    ]
    stages = {"clean": contest.clean, **contest.stages}
    return Diagnosis(
        {
            "index": torch.tensor(spaced(len(samples), n_samples)),
            "label": y,
            "prediction": subject.problem.y,
            "margin": torch.stack(list(stages.values())),
        },
        axes={"stage": list(stages)},
        metadata={
            "model_name": name,
            "attack": attack.name if attack else "none",
            "norm": threat.norm,
            "eps": eps,
            "passes": engine.passes.total,
            "checks": [asdict(outcome) for outcome in outcomes],
        },
        provenance=provenance(
            engine.device,
            weights_sha256=weights_hash(engine.model),
            precision=engine.precision,
            seed=seed,
            queries=queries,
            attack=attack.settings() if attack else "none",
            **recorded(normalization),
        ),
        findings=[*findings_of(outcomes), *contest.findings],
    )


def resolve_attack(
    attack: str | Attack | None,
    eps: float | None,
    norm: str | Norm | None,
    bounds: tuple[float, float] | None,
    seed: int,
) -> tuple[Attack | None, Threat, float]:
    """The attack, its threat and one eps above 0. An `Attack` object has the last word on the threat."""
    chosen = as_attack(attack, norm=norm, seed=seed, bounds=bounds)
    threat = attack.threat if isinstance(attack, Attack) else Threat(norm or "Linf", bounds)
    if threat.is_relative:
        raise InputError(f"This study takes one radius for all samples, and {threat.norm} has one each. Use 'L2'.")
    if eps is None:
        eps = attack.eps if isinstance(attack, Attack) else threat.ball.default_eps  # type: ignore[assignment]
    eps = checks.as_number(eps, "eps")
    if eps == 0:
        raise InputError("eps is 0, which leaves an attack no room. Give the eps at which the model is evaluated.")
    threat.check_eps(torch.tensor([eps], dtype=torch.float64))
    if chosen is not None and isinstance(attack, str):
        chosen.eps = eps
    return chosen, threat, eps
