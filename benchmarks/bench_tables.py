"""`read_table` beside `pandas.read_csv`, on clean CSV files of about 3.4 MB. The times are the process's CPU time."""

import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import print_machine, print_ratio
from torchstress.loading.tables.read import read_table


def tables(rng):
    """Each with a column of classes."""
    rows = 40_000
    shapes = {
        "500 columns of counts": pd.DataFrame(rng.poisson(2, (3400, 500))).add_prefix("call_"),
        "20 columns of measurements": pd.DataFrame(rng.normal(size=(23_000, 20)).round(4)).add_prefix("x_"),
        "dates, hashes, words and numbers": pd.DataFrame(
            {
                "seen": (pd.Timestamp("2020") + pd.to_timedelta(rng.integers(999, size=rows), "D")).date,
                "md5": [rng.bytes(16).hex() for _ in range(rows)],
                "protocol": rng.choice(["tcp", "udp", "icmp"], rows),
                "size": rng.integers(10**6, size=rows),
                "entropy": rng.uniform(0, 8, rows),
            }
        ),
    }
    return {name: table.assign(label=rng.choice(["benign", "malware"], len(table))) for name, table in shapes.items()}


def main():
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        for name, table in tables(np.random.default_rng(0)).items():
            table.to_csv(path, index=False)
            ours, theirs = (
                min(timeit.repeat(read, timer=time.process_time, number=1, repeat=4))
                for read in (partial(read_table, path, label="label"), partial(pd.read_csv, path))
            )
            detail = f"{ours:.3f} s for {theirs:.3f} s"
            print_ratio(f"{name}, {path.stat().st_size / 1e6:.1f} MB", ours / theirs, at_most=5, detail=detail)


if __name__ == "__main__":
    main()
