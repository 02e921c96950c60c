"""Tests and benchmarks the GPU path on this machine's card, with no network, and prints a table row by row."""

import argparse
import importlib
import multiprocessing
import os
import signal
import sys
import time
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path

from benchmarks.gpu_check import packing

ROOT = Path(__file__).resolve().parents[2]
SECONDS = {
    "tests": 450,
    "studies": 180,
    "job": 180,
    "resume": 300,
    "tf32": 180,
    "sweeps": 180,
    "attacks": 450,
    "corruptions": 60,
}
"""When each part is stopped. Any one fits a command of 8 minutes."""
OK, MISSED, NOT_RUN, FAILED = "ok", "target missed", "not run", "FAILED"
_COLUMNS = {"part": 11, "check": 62, "measured": 62, "verdict": len(MISSED)}


def main(argv=None):
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(SECONDS)} (default: all)")
    parser.add_argument("--pack", type=Path, metavar="DIR", help="only gather what a typical GPU machine lacks in DIR")
    parser.add_argument("--from", dest="packed", type=Path, metavar="DIR", help="use the folder that --pack made")
    parser.add_argument("--rehearse", action="store_true", help="on an imitated card, at tiny sizes")
    parser.add_argument("--out", type=Path, metavar="FILE", help="write the table there too")
    args = parser.parse_args(argv)
    if unknown := set(args.parts) - set(SECONDS):
        parser.error(f"there is no part {unknown.pop()!r}: choose from {', '.join(SECONDS)}")
    if args.pack:
        return packing.pack(args.pack)
    if args.out and not args.out.parent.is_dir():
        parser.error(f"there is no folder {args.out.parent} for --out")
    os.environ["HF_HUB_OFFLINE"] = "1"
    if args.packed:
        packing.use(args.packed.resolve(), alone=args.rehearse)
    with ExitStack() as stack:
        title, verdicts = _machine(stack, rehearse=args.rehearse), set()
        files = [sys.stdout, *([stack.enter_context(args.out.open("w"))] if args.out else [])]

        def write(text):
            for file in files:
                print(text, file=file, flush=True)

        write("\n".join([title, "", _line(_COLUMNS), _line("-" * width for width in _COLUMNS.values())]))
        for part in args.parts or SECONDS:
            for row in run_part(part, rehearse=args.rehearse):
                write(_line([part, *row]))
                verdicts.add(row[-1])
    return int(FAILED in verdicts)


def _line(cells):
    padded = (cell.replace("|", "/").ljust(width) for cell, width in zip(cells, _COLUMNS.values(), strict=True))
    return f"| {' | '.join(padded)} |"


def _machine(stack, *, rehearse):
    """The table's title. For a rehearsal, `stack` gets the imitated card, before anything has chosen a device."""
    import torch

    try:
        if rehearse:
            from tests.support.card import imitated_card

            os.environ["CUDA_VISIBLE_DEVICES"] = ""
            stack.enter_context(imitated_card())
        importlib.import_module("benchmarks.gpu_check.parts")
    except ImportError as error:
        sys.exit(f"{error}. Run scripts/gpu-check --pack DIR on a machine that has it, and pass --from DIR here.")
    if rehearse:
        return f"Rehearsal on an imitated card, torch {torch.__version__}: the figures mean nothing"
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no CUDA device. Set PYTHON to one that does, or pass --rehearse.")
    versions = f"torch {torch.__version__}, CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
    return f"{torch.cuda.get_device_name()} ({torch.cuda.device_count()} of them), {versions}"


def run_part(part, *, rehearse):
    """Yields each row as it comes. A part has a process of its own, since an error on a card spoils all later work."""
    # Forking spares the imports, but a process that has seen a real card cannot fork.
    context, began = multiprocessing.get_context("fork" if rehearse else "spawn"), time.monotonic()
    rows, sender = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(part, rehearse, sender))
    process.start()
    try:
        while process.is_alive() and time.monotonic() - began < SECONDS[part]:
            if rows.poll(0.1):
                yield rows.recv()
        status = process.exitcode
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()  # it may not have made its group yet
        process.join()
    while rows.poll():
        yield rows.recv()
    if status != 0:
        yield "the rest", f"stopped after {SECONDS[part]} s" if status is None else f"exit {status}", FAILED
    print(f"== {part} took {time.monotonic() - began:.0f} s", file=sys.stderr, flush=True)


def _work(part, rehearse, sender):
    os.setsid()  # so that what it starts is stopped with it
    os.dup2(2, 1)  # standard output is for the table
    os.chdir(ROOT)
    for name, check in getattr(importlib.import_module("benchmarks.gpu_check.parts"), part)(rehearse):
        try:
            measured, verdict = check()
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            measured, verdict = f"{type(error).__name__}: {error}".splitlines()[0][:120], FAILED
        sender.send((name, measured, verdict))
