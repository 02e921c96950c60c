"""Side-by-side timing. Contenders take turns, so that a busy machine slows all of them alike."""

import resource
import sys
import time

import torch

from torchstress.core.provenance import device_name
from torchstress.runtime.placement import choose_device, synchronize

DEVICE = choose_device()


def print_machine():
    print(f"{device_name(DEVICE)}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def wall_seconds(work):
    """With the device's queue."""
    synchronize(DEVICE)
    start = time.perf_counter()
    work()
    synchronize(DEVICE)
    return time.perf_counter() - start


def cpu_seconds(work, *arguments, **options):
    start = time.process_time()
    work(*arguments, **options)
    return time.process_time() - start


def take_turns(contenders, rounds, alternate=False, clock=wall_seconds):
    """All times of each function in the dict `contenders`. With `alternate`, every other round runs backwards."""
    times = {name: [] for name in contenders}
    for round_ in range(rounds):
        for name in reversed(contenders) if alternate and round_ % 2 else contenders:
            times[name].append(clock(contenders[name]))
    return times


def race(contenders, rounds=3, warm_up=True, clock=wall_seconds):
    """The best time of each function in the dict `contenders`."""
    if warm_up:
        for work in contenders.values():
            work()
    return {name: min(times) for name, times in take_turns(contenders, rounds, clock=clock).items()}


def race_on_one_core(contenders, rounds=3, warm_up=True):
    """As `race`, but on a CPU with one thread and in CPU time, for contenders of which only some can use more."""
    if DEVICE.type != "cpu":
        return race(contenders, rounds, warm_up)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    best = race(contenders, rounds, warm_up, cpu_seconds)
    torch.set_num_threads(threads)
    return best


def print_ratio(label, ratio, *, at_most=None, at_least=None, detail=""):
    target = ""
    if at_most is not None:
        target = f"target <= {at_most:g}: {'met' if ratio <= at_most else 'MISSED'}"
    if at_least is not None:
        target = f"target >= {at_least:g}: {'met' if ratio >= at_least else 'MISSED'}"
    print(f"{label:<66}{ratio:8.2f}x  {target:<24}{detail}", flush=True)
