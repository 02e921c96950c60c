"""`torchstress sweep`."""

import argparse
from typing import Any

from torchstress import attacks
from torchstress.cli import inputs, options, outputs
from torchstress.core.errors import InputError
from torchstress.loading.data.image_set import printable
from torchstress.loading.models import LoadedModel
from torchstress.loading.models.onnx import OnnxModel
from torchstress.studies.experiment.experiment import CompositionalExperiment
from torchstress.studies.experiment.results import CompositionalResults
from torchstress.transforms import get_all_perturbations, get_corruptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_model_options(parser, several=True)
    inputs.add_data_options(parser)
    add_grid_options(parser)
    options.add_run_options(parser, long=True)
    outputs.add_output_options(parser, fail_under=True)


def add_grid_options(parser: argparse.ArgumentParser) -> None:
    inputs.add_task_options(parser)
    group = parser.add_argument_group("grid")
    group.add_argument(
        "--transforms",
        nargs="+",
        metavar="NAME",
        help=f"all, none, a chain such as fog+noise, or any of: {', '.join(get_all_perturbations())} "
        "(default: the first four); or a common corruption, such as imagenet-c/snow",
    )
    group.add_argument(
        "--corruptions",
        metavar="PRESET",
        help="imagenet, cifar or coco: the 15 common corruptions at their 5 severities, made on the fly, with the mean "
        "(mPC), the relative figure (rPC) and mCE; no attack unless --attack names one",
    )
    group.add_argument("--frost-dir", metavar="DIR", help="with --corruptions: a folder with the frost photographs")
    group.add_argument("--severities", "--intensities", nargs="+", metavar="S", help="default: 0 0.2 ... 1")
    group.add_argument(
        "--attack",
        help="fast (default; pgd where it cannot serve the task), none, fgsm, pgd, autoattack-apgd-ce or "
        "autoattack-standard",
    )
    group.add_argument("--eps", type=options.number, help="the radius at intensity 1 (default: 8/255; L2: 0.5)")
    group.add_argument("--norm", default="Linf", help="Linf (default), L2, L1, L0 (pixels) or L0-values")
    group.add_argument("--effort", type=options.number, help="more makes the fast attack stronger and slower")
    group.add_argument("--steps", type=options.positive, metavar="N", help="the steps of the pgd attack (default: 20)")
    group.add_argument("--cuda-graph", action="store_true", help="replay the attack's small batches as CUDA graphs")


def run(args: argparse.Namespace) -> int:
    task = inputs.task_of(args)
    if args.fail_under is not None and task.metrics[0] in task.errors:
        raise InputError(
            f"--fail-under is a floor, and a lower {task.metrics[0]} is better. Use compare --fail-if-worse."
        )
    results = measure(args, inputs.load_models(args))
    leading = [cell.metrics[task.metrics[0]] for sweep in results.sweeps.values() for cell in sweep.cells()]
    return outputs.finish(results, args, min(leading))


def _transforms(args: argparse.Namespace) -> Any:
    if args.corruptions is None:
        if args.frost_dir is not None:
            raise InputError("--frost-dir applies to --corruptions. Add that, or drop it.")
        names = args.transforms and options.words(args.transforms)
        return get_all_perturbations() if names == ["all"] else names
    if args.transforms or args.severities:
        raise InputError(
            "--corruptions sets the transforms and the severities. For a part of them, drop it and name each: "
            f"--transforms {args.corruptions}-c/snow --severities 0.2 0.6."
        )
    if args.attack is None and any(value is not None for value in (args.eps, args.effort, args.steps)):
        raise InputError("--corruptions runs no attack by itself. Add --attack, or drop --eps, --effort and --steps.")
    return get_corruptions(args.corruptions, frost_dir=args.frost_dir)


def measure(args: argparse.Namespace, loaded: dict[str, LoadedModel]) -> CompositionalResults:
    settings = {name: value for name in ("effort", "steps") if (value := getattr(args, name)) is not None}
    transforms, task = _transforms(args), inputs.task_of(args)
    default_attack = "none" if args.corruptions else "fast" if isinstance(task, attacks.Fast.tasks) else "pgd"
    name = args.attack or default_attack
    if name == "fast" and args.steps is not None:
        raise InputError(
            "The fast attack sets its own steps. Scale them with --effort, or give --steps to --attack pgd."
        )
    attack = attacks.build(name, norm=args.norm, seed=args.seed, **settings)
    if args.eps is not None:
        attack.eps = args.eps
    if attack.needs == "gradients" and not args.original:
        for name, model in loaded.items():
            if any(isinstance(part, OnnxModel) for part in model.model.modules()):
                raise InputError(
                    f"{name} has no gradients for the attack {attack.name!r}. Name its float original with "
                    "--original MODEL, or use --attack zoo, hopskipjump or none."
                )
    severities = args.severities and options.numbers(args.severities, "--severities")
    data = inputs.load_for_each(args, loaded)
    results = CompositionalExperiment(
        {name: model.model for name, model in loaded.items()},
        data,
        env_strategies=transforms,
        attack=attack,
        severities=severities,
        task=task,
        cuda_graph=args.cuda_graph,
        **options.run_settings(args),
    ).run(confirm=args.confirm)
    for name, sweep in results.sweeps.items():
        sweep.provenance["data"] = printable(args.data)
        if hasattr(data[name], "preprocess"):
            sweep.provenance["preprocessing"] = repr(data[name].preprocess)
    return results
