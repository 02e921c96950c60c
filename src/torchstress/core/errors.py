"""Errors that the user can fix. Each message names the cause and the fix."""

import difflib
import importlib
import importlib.metadata
import re
from collections.abc import Iterable
from typing import Any


class TorchstressError(Exception):
    """Base of every error that the user can fix."""


class InputError(TorchstressError, ValueError):
    """A model, data set, file or setting that cannot give a right number."""


class ProtocolError(InputError):
    """A result may not be ranked on RobustBench.

    Args:
        message: The whole explanation.
        violations: Every way in which the result departs from the protocol; kept as `violations`.
    """

    def __init__(self, message: str, violations: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.violations = tuple(violations)


class ConfirmationRequired(TorchstressError, RuntimeError):
    """A run whose estimated time or cost is above the limit."""


class ResourceError(TorchstressError, RuntimeError):
    """Out of memory with a single sample, or a worker process is gone."""


class StoreError(TorchstressError):
    """A result or checkpoint that cannot be written or read."""


class MissingExtraError(TorchstressError, ImportError):
    """An optional dependency is not installed."""


class TorchstressWarning(UserWarning):
    """A number was produced, but there is reason to doubt it."""


def _install_command(extra: str) -> str:
    """Names the extra's own packages, which is right after any kind of install. torchstress is on no index."""
    try:
        declared = importlib.metadata.requires("torchstress") or []
    except importlib.metadata.PackageNotFoundError:
        declared = []
    matches = (re.fullmatch(rf"(.+?) *; *extra == .{extra}.", line) for line in declared)
    packages = " ".join(f'"{match[1]}"' for match in matches if match)
    return f"pip install {packages}" if packages else f'pip install ".[{extra}]" in a clone of torchstress.'


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module}, which could not be imported ({error}). Install the '{extra}' extra: "
            f"{_install_command(extra)}"
        ) from error
    except OSError as error:
        raise MissingExtraError(
            f"{module} is installed, but its compiled library does not load ({error}). "
            "Install the release that was built for your version of torch."
        ) from error


def unknown(what: str, name: object, known: Iterable[object]) -> InputError:
    """The error for a name that does not exist, with the nearest match and the full list."""
    names = [str(item) for item in known]
    nearest = difflib.get_close_matches(str(name), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"Unknown {what} {name!r}.{hint} Choose from: {', '.join(names)}.")
