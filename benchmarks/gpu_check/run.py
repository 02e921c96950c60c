"""Tests and benchmarks the GPU path on this machine's card, with no network, and prints one table."""

import argparse
import importlib
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from pathlib import Path

from benchmarks.gpu_check import packing

ROOT = Path(__file__).resolve().parents[2]
SECONDS = {"tests": 360, "studies": 90, "job": 150, "sweeps": 150, "attacks": 390, "corruptions": 55}
"""When each part is stopped. Together that is under 20 minutes."""
OK, MISSED, NOT_RUN, FAILED = "ok", "target missed", "not run", "FAILED"


def main(argv=None):
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(SECONDS)} (default: all)")
    parser.add_argument("--pack", type=Path, metavar="DIR", help="only gather what a typical GPU machine lacks in DIR")
    parser.add_argument("--from", dest="packed", type=Path, metavar="DIR", help="use the folder that --pack made")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU at tiny sizes: the figures mean nothing")
    parser.add_argument("--out", type=Path, metavar="FILE", help="write the table there too")
    args = parser.parse_args(argv)
    if unknown := set(args.parts) - set(SECONDS):
        parser.error(f"there is no part {unknown.pop()!r}: choose from {', '.join(SECONDS)}")
    if args.pack:
        return packing.pack(args.pack)
    if args.out and not args.out.parent.is_dir():
        parser.error(f"there is no folder {args.out.parent} for --out")
    os.environ["HF_HUB_OFFLINE"] = "1"
    if args.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if args.packed:
        packing.use(args.packed.resolve(), alone=args.rehearse)
    title, rows = _machine(args.rehearse), []
    for part in args.parts or SECONDS:
        print(f"== {part}", file=sys.stderr, flush=True)
        rows += run_part(part, rehearse=args.rehearse)
    print(text := table(title, rows))
    if args.out:
        args.out.write_text(text + "\n")
    return int(any(row[-1] == FAILED for row in rows))


def _machine(rehearse):
    import torch

    try:
        importlib.import_module("benchmarks.gpu_check.parts")
    except ImportError as error:
        sys.exit(f"{error}. Run scripts/gpu-check --pack DIR on a machine that has it, and pass --from DIR here.")
    if rehearse:
        return f"Rehearsal on the CPU, torch {torch.__version__}: the figures mean nothing"
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no CUDA device. Set PYTHON to one that does, or pass --rehearse.")
    versions = f"torch {torch.__version__}, CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
    return f"{torch.cuda.get_device_name()} ({torch.cuda.device_count()} of them), {versions}"


def run_part(part, *, rehearse):
    """The rows of one part. It has a process of its own, since an error on a card spoils all later work there."""
    with tempfile.TemporaryDirectory() as folder:
        log, began = Path(folder, "rows.jsonl"), time.monotonic()
        log.touch()
        # Forking spares the imports, but a process that has seen a card cannot fork.
        context = multiprocessing.get_context("fork" if rehearse else "spawn")
        process = context.Process(target=_work, args=(part, rehearse, log))
        process.start()
        try:
            process.join(SECONDS[part])
            status = process.exitcode
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()  # it may not have made its group yet
            process.join()
        rows = [json.loads(line) for line in log.read_text().splitlines()]
    if status != 0:
        rows.append(["the rest", f"stopped after {SECONDS[part]} s" if status is None else f"exit {status}", FAILED])
    print(f"== {part} took {time.monotonic() - began:.0f} s", file=sys.stderr, flush=True)
    return [[part, *row] for row in rows]


def _work(part, rehearse, log):
    os.setsid()  # so that what it starts is stopped with it
    os.dup2(2, 1)  # standard output is for the table
    os.chdir(ROOT)
    for name, check in getattr(importlib.import_module("benchmarks.gpu_check.parts"), part)(rehearse):
        try:
            measured, verdict = check()
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            measured, verdict = f"{type(error).__name__}: {error}".splitlines()[0][:120], FAILED
        with log.open("a") as file:
            print(json.dumps([name, measured, verdict]), file=file)


def table(title, rows):
    rows = [["part", "check", "measured", "verdict"], *([cell.replace("|", "/") for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join([title, "", *(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)])
