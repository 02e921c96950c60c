"""Each part yields `(name, check)`. A check returns what it measured and a verdict; `tiny` is for the rehearsal."""

from collections import Counter
from functools import cache, partial

import pytest
import torch

import torchstress as ts
from benchmarks.bench_sweep import COLUMNS, bare_passes, best
from benchmarks.gpu_check import networks
from benchmarks.gpu_check.jobs import job, resume, tf32  # noqa: F401  They are parts too.
from benchmarks.gpu_check.run import FAILED, MISSED, NOT_RUN, OK, ROOT
from benchmarks.gpu_check.studies import STUDIES
from benchmarks.harness import DEVICE, race, wall_seconds
from tests.support import shared
from tests.support.models import images
from torchstress.attacks import Fast
from torchstress.core.errors import MissingExtraError
from torchstress.runtime.engine import Engine
from torchstress.transforms import Corruption
from torchstress.transforms.corruptions.presets import STANDARD

_EPS = 4 / 255
_SWEEP_SECONDS = 3


def tests(tiny):
    yield "tests marked cuda, NCCL among them", partial(_cuda_tests, tiny)


def _cuda_tests(tiny):
    outcomes = Counter()

    class Tally:
        def pytest_collection_finish(self, session):
            outcomes["collected"] = len(session.items)

        def pytest_runtest_logreport(self, report):
            if report.when == "call" or not report.passed:
                outcomes[report.outcome] += 1

    # Only these files: others import packages that have no place on a GPU machine.
    files = [str(path) for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.cuda" in path.read_text()]
    options = ["-q", "--tb=short", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    status = pytest.main(
        [*options, *(["-m", "cuda", "--collect-only", "-q"] if tiny else ["--real-card"]), *files], plugins=[Tally()]
    )
    measured = ", ".join(f"{outcomes[outcome]} {outcome}" for outcome in ("collected", "passed", "failed", "skipped"))
    return measured, OK if status == 0 and outcomes["collected" if tiny else "passed"] else FAILED


def studies(tiny):
    torch.backends.cudnn.allow_tf32 = False  # on so few samples its rounding would show
    for name, study in STUDIES.items():
        yield name, partial(agreement, study, DEVICE)


def agreement(study, device):
    """Whether `study` gives the CPU's figures on `device`, to a tenth of the largest: a sample or so may tip."""
    try:
        expected = study(torch.device("cpu"))
    except MissingExtraError as error:
        return str(error).partition(", which")[0], NOT_RUN
    found, tolerance = study(device).cpu(), 0.1 * expected.max()
    # Figures that are all alike would agree even if nothing had been perturbed.
    agrees = (found - expected).abs().max() <= tolerance < expected.max() - expected.min()
    shown = [", ".join(f"{value:.3g}" for value in figures.tolist()) for figures in (found, expected)]
    return "; on the CPU ".join(shown), OK if agrees else FAILED


def sweeps(tiny):
    wide = partial(networks.wide_resnet, *((10, 1) if tiny else (28, 10)))
    cases = {"ResNet-18": (networks.resnet18, 224), "WRN-28-10": (wide, 32), "ResNet-50": (networks.resnet50, 224)}
    for name, (build, side) in cases.items():
        yield f"{name} at {side} px: sweep / bare passes (target 1.1)", partial(_sweep, build, side, tiny)


def _sweep(build, side, tiny):
    model, x = build().to(DEVICE), images(1 if tiny else 128, 3, *[32 if tiny else side] * 2)
    if not tiny:  # enough images for a few seconds, on a slow card or a quick one
        x = x.repeat(max(1, round(_SWEEP_SECONDS / race({"": bare_passes(model, x, 128)}, rounds=1)[""])), 1, 1, 1)
    pixels, y = x.mul(255).round().byte(), torch.zeros(len(x), dtype=torch.long)
    floors = {f"bare {size}": bare_passes(model, x, size) for size in ((COLUMNS,) if tiny else (128, 512))}
    times = race({"ours": lambda: ts.sweep(model, pixels, y), **floors}, rounds=1 if tiny else 2, warm_up=not tiny)
    ratio, rate = times["ours"] / best(times, "bare"), COLUMNS * len(x) / times["ours"]
    return f"{ratio:.2f}x; {len(x):,} images, {rate:,.0f} passes/s", OK if ratio <= 1.1 else MISSED


def attacks(tiny):
    n = 4 if tiny else 1000

    @cache
    def case():
        torch.manual_seed(0)
        x, y = (part.to(DEVICE) for part in shared.cifar10(5 * n if tiny else None))
        model = networks.wide_resnet(*((10, 1) if tiny else (16, 4)))
        model = networks.trained(model, x[n:], y[n:], _EPS, epochs=1 if tiny else 20, batch_size=4 if tiny else 250)
        with torch.no_grad():  # so few steps may leave no image right, and so none to attack
            return model, x[:n], model(x[:n]).argmax(1) if tiny else y[:n]

    @cache
    def run(name):
        """The attack's verdicts, its seconds once it is warm, and how its steps ran."""
        model, x, y = case()
        if name == "autoattack":
            attack = ts.attacks.build("autoattack-apgd-ce" if tiny else "autoattack-standard", eps=_EPS)
        else:
            attack = Fast(_EPS, effort=0.1 if tiny else 1, cuda_graph=name == "graph")
        found = []
        with Engine(model) as engine:
            # A batch size is captured when it comes a third time. AutoAttack's minutes dwarf what first calls cost.
            for _ in range(0 if name == "autoattack" else 3):
                attack.run(engine, x, y)
            seconds = wall_seconds(lambda: found.append(attack.run(engine, x, y)))
        return found[0].robust, seconds, engine.notes.get("search_step")

    def training():
        seconds, (model, x, y) = wall_seconds(case), case()
        with torch.no_grad():
            right = int((model(x).argmax(1) == y).sum())
        return f"{seconds:.0f} s; {right} of {n} right", OK if right > 0.3 * n else FAILED

    def eager():
        robust, seconds, _ = run("eager")
        return f"{int(robust.sum())} robust in {seconds:.2f} s", OK if tiny or robust.any() else FAILED

    def graph():
        robust, seconds, how = run("graph")
        differing = int((robust != run("eager")[0]).sum())
        agrees = differing <= 0.003 * n and how == "CUDA graph"
        return f"{int(robust.sum())} robust in {seconds:.2f} s; {differing} differ; {how}", OK if agrees else FAILED

    def verdicts():
        (theirs, seconds, _), ours = run("autoattack"), run("eager")[0]
        missed, extra = int((ours & ~theirs).sum()), int((theirs & ~ours).sum())
        measured = f"{int(theirs.sum())} robust in {seconds:.0f} s; fast misses {missed} and fools {extra} more"
        return measured, OK if tiny or missed - extra <= 0.005 * n else FAILED

    def speed(name):
        ratio = run("autoattack")[1] / run(name)[1]
        return f"{ratio:.0f}x", OK if ratio >= 100 else MISSED

    yield "adversarial training of a WRN-16-4 at 4/255", training
    yield "fast", eager
    yield "fast with cuda_graph=True", graph
    yield "AutoAttack", verdicts
    yield "AutoAttack's seconds / fast's (target 100)", partial(speed, "eager")
    yield "the same with cuda_graph=True", partial(speed, "graph")


def corruptions(tiny):
    yield "14 common corruptions at 224 px (frost needs its photographs)", partial(_corruptions, tiny)


@torch.no_grad()
def _corruptions(tiny):
    x = images(*((1, 3, 32, 32) if tiny else (125, 3, 224, 224))).to(DEVICE)
    levels = (torch.arange(len(x), device=DEVICE) % 5 + 1) / 5
    work = {name: partial(Corruption(name).to(DEVICE), x, levels) for name in STANDARD if name != "frost"}
    times = race(work, rounds=1 if tiny else 2, warm_up=not tiny)
    slowest, rate = max(times, key=times.get), len(x) * len(times) / sum(times.values())
    return f"{rate:,.0f} images/s; the slowest is {slowest}, at {len(x) / times[slowest]:,.0f}", OK
