"""Downloads that resume, and put either the right file in its place or nothing."""

import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

from torchstress.core.errors import InputError, require
from torchstress.core.version import __version__


def cache_dir() -> Path:
    """`$TORCHSTRESS_CACHE`, or `torchstress` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torchstress"
    return Path(os.environ.get("TORCHSTRESS_CACHE") or default).expanduser()


def file_md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def download(url: str, target: Path, *, md5: str | None = None, check: Callable[[Path], object] | None = None) -> Path:
    """`target`, fetched unless it is there already.

    `md5` is the checksum that the publisher gives. Where there is none, `check` raises `InputError` for a bad file.
    """

    def is_there() -> bool:
        return target.is_file() and (md5 is None or file_md5(target) == md5)

    if is_there():
        return target
    gdown, filelock = require("gdown", "download"), require("filelock", "download")
    came, by_hand = target.with_name(f".{target.name}.new"), f"fetch it yourself and save it as {target}."
    settings = {"timeout": 30, "user_agent": f"torchstress/{__version__}", "use_cookies": False}
    try:
        with filelock.FileLock(f"{came}.lock"):  # the ranks of one job all come here
            if is_there():
                return target
            gdown.download(url, str(came), resume=True, quiet=not sys.stderr.isatty(), **settings)
            if flaw := _flaw(came, md5, check):
                came.unlink()
                raise InputError(f"{url} {flaw}, or {by_hand}")
            return came.replace(target)
    except gdown.exceptions.DownloadError as error:
        raise InputError(
            f"The download of {url} was cut short. Run again to resume it, delete {came}*.part to start "
            f"afresh, or {by_hand}"
        ) from error
    except OSError as error:
        raise InputError(f"Cannot download {url}: {error}. Try again, or {by_hand}") from error


def _flaw(file: Path, md5: str | None, check: Callable[[Path], object] | None) -> str | None:
    with file.open("rb") as came:
        start = came.read(2**16).lower()
    if start.lstrip().startswith(b"<") and (b"quota exceeded" in start or b"too many users" in start):
        return "gave a web page: too many people have fetched this file from Google Drive lately. Wait up to a day"
    if md5 is not None and file_md5(file) != md5:
        return "gave another file than the official one, perhaps an error page. Try again"
    try:
        if check is not None:
            check(file)
    except InputError as error:
        return f"did not give the file: {str(error).replace(str(file), 'what came')} Try again"
    return None
