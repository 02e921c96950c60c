"""The work on one shard, and the evidence that it leaves."""

import hashlib
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from torchstress.attacks.autoattack import AutoAttack
from torchstress.core import checks
from torchstress.core.records import Record, tensor_bytes
from torchstress.runtime.engine import Engine
from torchstress.runtime.samples import Shard
from torchstress.runtime.shards import Job, findings_header
from torchstress.studies.model_replay import replay_model
from torchstress.studies.model_study import Setup
from torchstress.tasks.doubts import output_findings
from torchstress.tasks.registry import CLASSIFICATION


def image_digests(x: Tensor) -> Tensor:
    """64 bits of each image's SHA-256, `[N]`. They let `verify` name the image that differs."""
    heads = b"".join(hashlib.sha256(tensor_bytes(image)).digest()[:8] for image in x.float().cpu() + 0.0)
    return torch.frombuffer(bytearray(heads), dtype=torch.int64)


def attack_job(engine: Engine, setup: Setup, attack: AutoAttack, *, keep_examples: bool) -> Job:
    settings = (attack.name, attack.library, attack.norm, attack.eps, attack.seed, engine.batch_size, keep_examples)
    compute = partial(_attack, engine, attack, keep_examples)
    return Job(("robustbench", settings), compute, setup.work, partial(_replay, engine, setup), setup.trial(engine))


def plain_job(engine: Engine, setup: Setup, cell: tuple[str, int] | None) -> Job:
    """One forward pass over the clean images, or over those of a corruption and severity."""
    compute = partial(_classify, engine, cell is None)
    return Job(("robustbench", cell, engine.batch_size), compute, replay=partial(_replay, engine, setup))


def _replay(engine: Engine, setup: Setup, shard: Shard) -> dict[str, Tensor]:
    return replay_model(setup, engine, replace(shard, x=checks.as_images(shard.x)))


def _verdicts(logits: Tensor, shard: Shard) -> dict[str, Tensor]:
    assert shard.y is not None
    scores = CLASSIFICATION.statistics(logits, shard.y.to(logits.device))
    return {"label": shard.y.cpu(), **{name: scores[name].cpu() for name in ("prediction", "confidence", "loss")}}


def _attack(engine: Engine, attack: AutoAttack, keep_examples: bool, shard: Shard) -> Record:
    assert shard.y is not None
    found = attack.run(engine, shard.x, shard.y)
    arrays = _verdicts(found.logits, shard) | {
        "image_digest": image_digests(shard.x),
        "correct": found.robust,
        "unattacked_correct": found.clean_correct,
        "unattacked_prediction": found.clean_logits.argmax(1),
        "size": found.size,
    }
    if keep_examples:
        arrays["adversarial_examples"] = found.x_adv[found.success]
    header = {
        "samples": [shard.span.start, shard.span.stop],
        "searches": list(found.details),
        "passes": [found.passes.forward, found.passes.backward],
    }
    return Record(arrays, header | findings_header(found.findings))


def _classify(engine: Engine, is_clean: bool, shard: Shard) -> Record:
    assert shard.y is not None
    logits = engine.outputs(checks.as_images(shard.x.to(engine.device)))
    checks.check_logits(logits, shard.y, "of the test images")
    digests = {"image_digest": image_digests(shard.x)} if is_clean else {}
    return Record(_verdicts(logits, shard) | digests, findings_header(output_findings(CLASSIFICATION, logits)))
