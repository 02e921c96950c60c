"""The main job as a command: at full size, through a kill, and with and without TF32."""

import tempfile
from functools import partial
from pathlib import Path

import torch

import torchstress as ts
from benchmarks.gpu_check import networks
from benchmarks.gpu_check.run import FAILED, NOT_RUN, OK
from benchmarks.harness import DEVICE, wall_seconds
from tests.support import shared
from tests.support.card import card_environment
from tests.support.killing import killed_and_resumed, stored_shards
from torchstress import cli
from torchstress.core.provenance import numerics

_CIFAR = (
    *(f"{shared.__file__}:ResNet4b", "--weights", shared.DATA / "robust_models/cifar10_resnet4b.safetensors"),
    *("--data", shared.DATA / "cifar10_test.npz"),
)
_JPEG = f"{networks.__file__}:resnet18", "--data", shared.DATA / "imagenet_sample/val"
_TINY_FAST = "--effort", 0.1, "--eps", "2/255", "--intensities", 0, 1


def job(tiny):
    yield "torchstress sweep: a CIFAR-10 ResNet under fast", partial(_cifar_job, tiny)
    yield "torchstress sweep: ResNet-18 on JPEG files", partial(_jpeg_job, tiny)


def _on_the_card(result):
    if result.provenance["device_type"] != "cuda":
        raise RuntimeError(f"it ran on {result.provenance['device']}")
    return result


def _command(*words):
    """The one sweep that the command line leaves, and its seconds."""
    with tempfile.TemporaryDirectory() as folder:
        words, status = ["sweep", *map(str, words), "--out", folder, "--confirm"], []
        seconds = wall_seconds(lambda: status.append(cli.main(words)))
        if status != [0]:
            raise RuntimeError(f"exit status {status[0]}")
        (result,) = ts.load(folder).sweeps.values()
    return _on_the_card(result), seconds


def _cifar_job(tiny):
    size = ("--limit", 4, "--intensities", 0, 1, "--effort", 0.1) if tiny else ()
    grid = "--attack", "fast", "--transforms", "none", *([] if tiny else ["blur", "noise", "brightness"])
    result, seconds = _command(*_CIFAR, *grid, *size)
    clean, robust = result.accuracy[0, 0], result.accuracy[0, -1]
    # Published: 77.20% clean. AutoAttack leaves about 14% of the first thousand at 8/255.
    right = robust < clean if tiny else abs(clean - 0.772) < 0.003 and 0.11 < robust < 0.17
    measured = f"{result.n_samples:,} images in {seconds:.1f} s: {clean:.2%} clean, {robust:.2%} at 8/255"
    return measured, OK if right else FAILED


def _jpeg_job(tiny):
    # At this size the files make three shards, so two are read ahead.
    size = ("--resize", 36, "--crop", 32, "--limit", 2) if tiny else ("--resize", 438, "--crop", 384)
    result, seconds = _command(*_JPEG, *size, "--attack", "none", "--transforms", "blur")
    return f"{result.n_samples} images in {seconds:.1f} s, with untrained weights", OK


def resume(tiny):
    size = ("--limit", 9, "--shard-size", 3, *_TINY_FAST) if tiny else ("--limit", 2000, "--shard-size", 250)
    words = *_CIFAR, *size, "--attack", "fast", "--transforms", "noise"
    yield "killed and resumed: the CIFAR-10 ResNet under fast", partial(_resume, words, tiny)


def _resume(words, tiny):
    with tempfile.TemporaryDirectory() as folder:
        result, before, after = killed_and_resumed(words, Path(folder), card_environment() if tiny else None)
    _on_the_card(result)
    return f"{before} of {after} shards were kept; the figures of a whole run", OK


def tf32(tiny):
    yield "TF32 on against off: the CIFAR-10 ResNet under fast", partial(_with_tf32, _verdicts, tiny)
    yield "TF32 on: a deep network resumes with other chunks", partial(_with_tf32, _other_chunks, tiny)


def _set_precision(precision):
    torch.backends.cudnn.conv.fp32_precision = torch.backends.cuda.matmul.fp32_precision = precision


def _with_tf32(check, tiny):
    _set_precision("tf32")
    return check(tiny) if numerics(DEVICE)["tf32_convolution"] else ("this card has no TF32", NOT_RUN)


def _verdicts(tiny):
    size = ("--limit", 4, *_TINY_FAST) if tiny else ("--limit", 1000)
    rounded, _ = _command(*(words := (*_CIFAR, *size, "--attack", "fast", "--transforms", "none")))
    _set_precision("ieee")
    exact, _ = _command(*words)
    differing = float((rounded.correct != exact.correct).float().mean())
    alarms = {finding.code for finding in rounded.findings} - {finding.code for finding in exact.findings}
    was_rounded = not torch.equal(rounded.arrays["loss"][0, 0], exact.arrays["loss"][0, 0])
    measured = f"{differing:.2%} of verdicts differ; new findings: {', '.join(sorted(alarms)) or 'none'}"
    return measured, OK if was_rounded and differing <= 0.005 and not alarms else FAILED


def _other_chunks(tiny):
    """The first run measures the model, and the second is given a batch size."""
    model, (x, y) = networks.wide_resnet(*((10, 1) if tiny else (28, 10))), shared.cifar10(4 if tiny else 64)
    with tempfile.TemporaryDirectory() as folder:
        stored, options = [], {"attack": ts.attacks.PGD(steps=2), "checkpoint_dir": folder, "shard_size": len(x) // 2}
        for batch_size in (None, 5):
            _on_the_card(ts.sweep(model, x, y, ["noise"], batch_size=batch_size, **options))
            stored.append(stored_shards(folder))
    again = len(stored[1].items() - stored[0].items())
    return f"{again} of {len(stored[0])} shards were computed again", FAILED if again or not stored[0] else OK
