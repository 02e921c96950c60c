"""`torchstress rl`."""

import argparse
import sys
from pathlib import Path
from typing import Any

from torch import nn

from torchstress import rl
from torchstress.cli import options, outputs
from torchstress.core.errors import InputError
from torchstress.loading.factory import call_factory
from torchstress.loading.weights import load_weights, read_state_dict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("grid", metavar="GRID", help="a YAML file with env_id and conditions")
    group = parser.add_argument_group("policy")
    factory_help = "file.py:factory, which returns an actor or a Stable-Baselines3 model"
    group.add_argument("factory", nargs="?", metavar="POLICY", help=factory_help)
    group.add_argument("--policy", "--actor", metavar="POLICY", help="the same, as an option")
    group.add_argument("--weights", metavar="FILE", help="safetensors or a state dict for the actor")
    group = parser.add_argument_group("run")
    group.add_argument("--episodes", type=options.positive, metavar="N", help="per condition (default: the grid's)")
    group.add_argument("--seed", type=int, help="the first reset seed (default: the grid's)")
    group.add_argument("--num-envs", type=options.positive, metavar="N", help="episodes side by side (32)")
    group.add_argument("--device", help="cpu, cuda or cuda:N (default: where the actor is)")
    group.add_argument("--batch-size", type=options.positive, metavar="N", help="rows per pass (default: what fits)")
    options.add_study_options(group)
    group.add_argument(
        "--fail-under",
        dest="return_floor",
        type=options.number,
        metavar="RETURN",
        help="exit with 1 if any condition's mean return is below this",
    )
    outputs.add_output_options(parser)


def _load_actor(spec: str, weights: str | None) -> Any:
    from torchstress.rl.sb3 import is_sb3  # needs Gymnasium, which the other commands do not

    actor = call_factory(spec)
    if is_sb3(actor):
        if weights is not None:
            raise InputError("--weights does not apply to a Stable-Baselines3 model. Load it in the factory.")
        return rl.sb3_actor(actor)
    if weights is None:
        return actor
    if not isinstance(actor, nn.Module):
        raise InputError(f"{spec} gave a {type(actor).__name__}. For --weights it must return a torch.nn.Module.")
    return load_weights(actor, read_state_dict(weights))


def run(args: argparse.Namespace) -> int:
    if (args.factory is None) == (args.policy is None):
        raise InputError("Name one policy, as in: torchstress rl grid.yaml file.py:factory")
    spec = args.factory or args.policy
    result = rl.evaluate(
        _load_actor(spec, args.weights),
        args.grid,
        episodes=args.episodes,
        num_envs=args.num_envs,
        name=Path(spec).name,
        **options.run_settings(args),
    )
    outputs.finish(result, args)
    lowest = float(result.mean_return.min())
    if args.return_floor is not None and lowest < args.return_floor:
        print(f"failed: a mean return of {lowest:.6g} is under the floor of {args.return_floor:g}", file=sys.stderr)
        return 1
    return 0
