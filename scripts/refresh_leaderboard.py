"""Rebuild the shipped leaderboard snapshot from RobustBench's `model_info` records. Needs only Python and git.

    python scripts/refresh_leaderboard.py                          # from upstream
    python scripts/refresh_leaderboard.py path/to/model_info       # from a clone
    python scripts/refresh_leaderboard.py path/to/model_info --date 2025-02-05   # from a plain folder

The snapshot's date is that of the last commit to `model_info`, never the day of the refresh.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from datetime import date
from fractions import Fraction
from pathlib import Path

UPSTREAM = "https://github.com/RobustBench/robustbench.git"
SNAPSHOT = Path(__file__).resolve().parents[1] / "src/torchstress/leaderboard/snapshot.json"
BOARDS = (
    "cifar10/Linf",
    "cifar10/L2",
    "cifar10/corruptions",
    "cifar100/Linf",
    "cifar100/corruptions",
    "imagenet/Linf",
    "imagenet/corruptions",
)
# A field outside this list might be the one that upstream now sorts on, so a person must look at it first.
KNOWN_FIELDS = {
    *("link", "name", "authors", "venue", "footnote", "dataset", "architecture", "eps"),
    *("additional_data", "number_forward_passes", "unreliable"),
    *("clean_acc", "reported", "autoattack_acc", "external"),
    *("corruptions_acc", "corruptions_mce", "corruptions_acc_3d", "corruptions_mce_3d"),
}


class Refused(Exception):
    pass


def percentage(record, field, highest=100):
    if field not in record:
        raise Refused(f"the field {field!r} is missing")
    value = record[field]
    try:
        if not isinstance(value, bool) and 0 <= float(value) <= highest:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise Refused(f"{field} is {value!r}, not a percentage")


def flag(record, field):
    if not isinstance(value := record.get(field, False), bool):
        raise Refused(f"{field} is {value!r}, not true or false")
    return value


def read_entry(path, board):
    record = json.loads(path.read_text(encoding="utf-8-sig"))
    if not isinstance(record, dict):
        raise Refused("it is not a JSON object")
    if strange := sorted(set(record) - KNOWN_FIELDS):
        raise Refused(f"unknown fields {strange}")
    entry = {
        "id": path.stem,
        "architecture": str(record.get("architecture") or ""),
        "extra_data": flag(record, "additional_data"),
        "unreliable": flag(record, "unreliable"),
        "clean": percentage(record, "clean_acc"),
    }
    if board.endswith("corruptions"):
        entry["robust"] = percentage(record, "corruptions_acc")
        if record.get("corruptions_mce") is not None:
            entry["mce"] = percentage(record, "corruptions_mce", highest=1000)
        return entry
    entry["autoattack"] = percentage(record, "autoattack_acc")
    entry["robust"] = percentage(record, "external") if "external" in record else entry["autoattack"]
    try:
        entry["eps"] = float(Fraction(str(record.get("eps"))))
    except (ValueError, ZeroDivisionError):
        raise Refused(f"eps is {record.get('eps')!r}, not a number") from None
    return entry


def read_board(folder, board):
    entries = []
    for path in sorted((folder / board).glob("[!.]*.json")):
        try:
            entries.append(read_entry(path, board))
        except (Refused, ValueError) as error:
            raise Refused(f"{path} does not follow the known schema: {error}.") from None
    if not entries:
        raise Refused(f"{folder / board} holds no records. Give RobustBench's model_info folder.")
    if max(entry["robust"] for entry in entries) <= 1:
        raise Refused(f"The accuracies in {folder / board} are shares, where the known schema has percentages.")
    return sorted(entries, key=lambda entry: -entry["robust"])


def alexnet_errors(folder):
    """AlexNet's mean error under each ImageNet-C corruption: the denominators of mCE."""
    path = folder / "imagenet/corruptions/unaggregated_results.csv"
    try:
        names, _, *rows = csv.reader(path.read_text(encoding="utf-8-sig").splitlines())
        (row,) = (row for row in rows if row[:1] == ["AlexNet"])
        errors = {}
        for name, accuracy in zip(names[1:], row[1:], strict=True):
            errors.setdefault(name, []).append(1 - float(accuracy))
    except (OSError, ValueError) as error:
        raise Refused(f"{path} does not hold one row of accuracies for AlexNet ({error}).") from None
    if len(errors) != 15 or any(len(five) != 5 or not 0 <= min(five) <= max(five) <= 1 for five in errors.values()):
        raise Refused(f"{path} does not hold shares for 15 corruptions at 5 severities.")
    return {name: round(sum(five) / 5, 6) for name, five in errors.items()}


def git(*arguments):
    try:
        return subprocess.run(["git", *arguments], check=True, capture_output=True, text=True).stdout.strip()
    except subprocess.CalledProcessError as error:
        raise Refused(f"git failed: {error.stderr.strip()}") from None
    except OSError as error:
        raise Refused(f"git cannot be run: {error}") from None


def last_change(folder):
    try:
        whole_history = git("-C", folder, "rev-parse", "--is-shallow-repository") == "false"
        changed = git("-C", folder, "log", "-1", "--format=%cs", "--", ".") if whole_history else ""
    except Refused:
        changed = ""
    if not changed:
        raise Refused(f"{folder} has no full git history to date it by. Pass --date, the day that it last changed.")
    return changed


def build(folder, day=None):
    boards = {board: read_board(folder, board) for board in BOARDS}
    return {
        "format": 1,
        "source": "RobustBench (Croce et al. 2021, MIT licence), model_info",
        "date": str(day or last_change(folder)),
        "alexnet_errors": alexnet_errors(folder),
        "boards": boards,
    }


def as_text(snapshot):
    """JSON with one entry per line, so that a refresh reads well as a diff."""
    head = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in snapshot.items() if key != "boards"]
    boards = [
        f'"{board}": [\n' + ",\n".join(f"  {json.dumps(entry)}" for entry in entries) + "\n]"
        for board, entries in snapshot["boards"].items()
    ]
    return "{\n" + ",\n".join([*head, '"boards": {\n' + ",\n".join(boards) + "\n}"]) + "\n}\n"


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, help="a model_info folder (default: clone upstream)")
    parser.add_argument("--date", type=date.fromisoformat, help="the day that the folder last changed")
    parser.add_argument("--upstream", default=UPSTREAM, help="the repository to clone")
    parser.add_argument("--out", type=Path, default=SNAPSHOT)
    args = parser.parse_args(argv)
    try:
        with tempfile.TemporaryDirectory() as clone:
            if args.folder is None:
                git("clone", "--quiet", "--filter=blob:none", "--", args.upstream, clone)
            snapshot = build(args.folder or Path(clone, "model_info"), args.date)
    except Refused as error:
        print(f"error: {error} The snapshot is unchanged.", file=sys.stderr)
        return 2
    args.out.write_text(as_text(snapshot), encoding="utf-8")
    print(f"{args.out}: {sum(map(len, snapshot['boards'].values()))} entries as of {snapshot['date']}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
