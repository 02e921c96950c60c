"""The warnings of a run, kept for its result."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from torchstress.core.errors import TorchstressWarning
from torchstress.core.findings import Finding
from torchstress.core.turns import TURN

_ABOUT_CODE = (DeprecationWarning, PendingDeprecationWarning, FutureWarning, ImportWarning, ResourceWarning)
_MOST_KEPT = 50


class CheckpointWarning(TorchstressWarning):
    """Stored work is not used. That costs time, and is no reason to doubt a number."""


class WarningLog:
    """`entries` maps each message to whether it is a reason for doubt, as ours are and other libraries' are not."""

    def __init__(self) -> None:
        self.entries: dict[str, bool] = {}
        self._raised: set[str] = set()

    @contextmanager
    def listening(self) -> Iterator[Self]:
        """Keep each warning, and pass it on once to the caller's filters. Ours are kept even if those ignore them."""

        def keep(message: Any, category: type[Warning], filename: str, lineno: int, *_: Any) -> None:
            if not TURN.is_ours:  # another thread's
                show(message, category, filename, lineno)
                return
            if (text := str(message)) in self._raised:
                return
            self._raised.add(text)
            if not issubclass(category, _ABOUT_CODE):
                self.extend([(text, category is not CheckpointWarning and issubclass(category, TorchstressWarning))])
            with warnings.catch_warnings():
                warnings.filters, warnings.showwarning = filters, show
                warnings.warn_explicit(message, category, filename, lineno)

        with TURN, warnings.catch_warnings():
            filters, show = list(warnings.filters), warnings.showwarning
            warnings.simplefilter("always", TorchstressWarning)
            warnings.showwarning = keep  # type: ignore[assignment]
            yield self

    def extend(self, entries: Iterable[Sequence[Any]]) -> None:
        for text, is_doubt in entries:
            if is_doubt or len(self.entries) < _MOST_KEPT:
                self.entries[text] = is_doubt

    def has_raised(self, finding: Finding) -> bool:
        return any(text.startswith(f"[{finding.code}] ") for text in self._raised)

    def messages(self, *, beside: Iterable[Finding]) -> list[str]:
        """All but those that are among the findings `beside`."""
        known = tuple(f"[{finding.code}] " for finding in beside)
        return [text for text in self.entries if not text.startswith(known)]

    def findings(self, *, beside: Iterable[Finding]) -> list[Finding]:
        doubts = [text for text in self.messages(beside=beside) if self.entries[text]]
        return [Finding("warning", " ".join(doubts), "Deal with this before you rely on the numbers.")] * bool(doubts)
