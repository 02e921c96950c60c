"""`torchstress verify`."""

import argparse

from torchstress.cli import inputs, options, outputs
from torchstress.cli.rank import add_board_data_options, name_the_board
from torchstress.core.result import load
from torchstress.leaderboard.verification import verify


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="the file that rank --bundle wrote")
    inputs.add_model_options(parser)
    add_board_data_options(parser)
    parser.add_argument(
        "--reattack", type=options.positive, default=0, metavar="N", help="attack N robust samples again"
    )
    options.add_run_options(parser)
    outputs.add_output_options(parser)


def run(args: argparse.Namespace) -> int:
    bundle = load(args.bundle)
    name_the_board(args, bundle.metadata.get("dataset", "cifar10"), bundle.metadata.get("threat", "Linf"))
    _, loaded = inputs.load_one_model(args)
    verification = verify(
        bundle,
        loaded.model,
        args.data,
        corruptions=args.corruptions,
        reattack=args.reattack,
        batch_size=args.batch_size,
        device=args.device,
        seed=args.seed,
    )
    outputs.finish(verification, args)
    return 0 if verification.passed else 1
