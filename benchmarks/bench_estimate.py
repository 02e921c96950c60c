"""The estimate against the time taken, for runs of over a minute on one slow core.

    python -m benchmarks.bench_estimate [CASE ...] [--scale 3] [--cpu-time]

It also gives the timing's share of the run, and how far the progress bar strayed from the share of the time gone.
"""

import argparse
import contextlib
import io
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import torch
import torchvision
from PIL import Image
from tqdm import tqdm

import torchstress as ts
from benchmarks.harness import print_machine
from tests.support import shared
from torchstress import cli
from torchstress.loading import Preprocess, load_data, load_model
from torchstress.runtime import cost, study

IMAGENET, COCO = shared.DATA / "imagenet_sample/val", shared.DATA / "coco_val80"
RESNET18, DETR = "timm:resnet18.a1_in1k", "hf:facebook/detr-resnet-50"


def experiment(models, *data, **settings):
    return ts.CompositionalExperiment(models, *data, **settings).run


def command(*words):
    """The estimate starts once the models are loaded, and so does the time taken."""
    return lambda: cli.main([*map(str, words), "--out", "out"])


def photographs(count):
    """Real photographs, enlarged to 12 megapixels."""
    Path("photos/0").mkdir(parents=True)
    for index, file in enumerate(sorted((COCO / "val2017").iterdir())[:4]):
        Image.open(file).convert("RGB").resize((4000, 3000)).save(f"{index}.jpg", quality=92)
    for index in range(count):
        Path(f"photos/0/{index}.jpg").symlink_to(Path(f"{index % 4}.jpg").absolute())
    return "photos"


def photos(n, labelled=True, names=("mobilenet",)):
    data = load_data(photographs(n(700)), Preprocess(256, 224), labelled=labelled)
    models = {name: torchvision.models.mobilenet_v3_small().eval() for name in names}
    return experiment(models, data, env_strategies=["noise"], severities=[0, 1], attack="none")


def cifar(n, count, **settings):
    return experiment({"resnet": shared.cifar10_resnet()}, *shared.cifar10(n(count)), **settings)


def imagenet(n, count, **settings):
    loaded = load_model(RESNET18)
    return experiment(
        {"resnet18": loaded.model},
        load_data(IMAGENET, loaded.preprocess, limit=n(count), count_classes=lambda _: 1000),
        **settings,
    )


def several(n):
    models = {"small": shared.cifar10_resnet(), "resnet18": torchvision.models.resnet18(num_classes=10).eval()}
    return experiment(models | {"again": shared.cifar10_resnet()}, *shared.cifar10(n(2000)), attack="none")


def study_of(function, n, count, **settings):
    model, (x, y) = shared.cifar10_resnet(), shared.cifar10(n(count))
    return lambda: function(model, x, y, verbose=True, **settings)


def detector(n, count, *words):
    data = COCO / "annotations/instances_val2017.json"
    return command("sweep", DETR, "--task", "detection", "--data", data, "--limit", n(count), *words)


CASES = {
    "photos": photos,
    "photos-unlabelled": lambda n: photos(n, labelled=False),
    "photos-several": lambda n: photos(n, names="abc"),
    "detector": lambda n: detector(n, 8, "--attack", "none", "--transforms", "blur", "--intensities", 0, 1),
    "detector-grid": lambda n: detector(n, 4, "--attack", "none", "--transforms", "blur", "noise"),
    "fast-robust": lambda n: cifar(n, 1200, eps=2 / 255),
    "fast-robust-8": lambda n: cifar(n, 1200),
    "fast-mnist": lambda n: experiment({"cnn": shared.mnist_cnn()}, *shared.mnist(n(400)), eps=0.3),
    "fast-ordinary": lambda n: imagenet(n, 12),
    "fast-ordinary-clean": lambda n: imagenet(n, 24, env_strategies=["none"]),
    "fast-command": lambda n: command(
        "sweep", RESNET18, "--data", IMAGENET, "--limit", n(8), "--checkpoint-dir", "shards"
    ),
    "pgd": lambda n: cifar(n, 1200, attack="pgd", eps=4 / 255),
    "corruptions": lambda n: study_of(ts.sweep, n, 6000, transforms="cifar-c"),
    "corruptions-command": lambda n: command(
        "sweep", RESNET18, "--data", IMAGENET, "--limit", n(16), "--corruptions", "imagenet"
    ),
    "several": several,
    "curve": lambda n: study_of(ts.robustness_curve, n, 3000),
    "worst-case": lambda n: study_of(ts.worst_case, n, 10_000, eps=2 / 255),
    "autoattack": lambda n: study_of(
        ts.sweep, n, 24, transforms=["none"], intensities=[1], attack="autoattack-standard", eps=2 / 255
    ),
}


def measure(run):
    """The estimate, the seconds taken, those of the timing, and the bar's largest error."""
    estimates, timings, marks = [], [], []
    announce, measure_pace, update = cost.Estimate.__str__, study.measure_pace, tqdm.update

    def timed(*given, **options):
        start, pace = cost.now(), measure_pace(*given, **options)
        timings.append(cost.now() - start)
        return pace

    def announced(estimate):
        estimates.append((estimate, cost.now()))
        return announce(estimate)

    def moved(bar, step):
        marks.extend([(cost.now(), bar.n), (cost.now(), bar.n + step)] if estimates else [])
        update(bar, step)

    with (
        mock.patch.object(cost.Estimate, "__str__", announced),
        mock.patch.object(study, "measure_pace", timed),
        mock.patch.object(tqdm, "update", moved),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as errors,
    ):
        run()
    if not estimates:
        raise SystemExit(errors.getvalue())
    (estimate, at), end = estimates[0], cost.now()
    stray = max(abs(shown - (then - at) / (end - at)) for then, shown in marks)
    return estimate, estimate.spent + end - at, sum(timings), stray


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of samples")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; run it under taskset on one core")
    args = parser.parse_args()
    if args.cpu_time:
        cost.now = time.process_time
    warnings.simplefilter("ignore")
    print_machine()
    print(f"{'':22}{'estimate':>10}{'taken':>9}{'ratio':>7}{'checks':>9}{'timing':>8}{'bar off by':>12}")
    for name in args.cases or CASES:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            torch.manual_seed(0)
            estimate, taken, timing, stray = measure(CASES[name](lambda count: max(2, round(count * args.scale))))
        ratio = estimate.seconds / taken
        print(
            f"{name:22}{estimate.seconds:8.1f} s{taken:7.1f} s{ratio:7.2f}{estimate.spent - timing:7.1f} s"
            f"{timing / taken:8.1%}{stray:12.0%}  within 1.5x: {'met' if 1 / 1.5 <= ratio <= 1.5 else 'MISSED'}",
            flush=True,
        )
