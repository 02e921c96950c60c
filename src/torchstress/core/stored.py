"""A result's declared fields: attributes that read what it stores.

The annotation gives the type, as in `omega: Tensor = stored.array("omega")`.
"""

from typing import Any


def array(name: str) -> Any:
    return property(lambda result: result.arrays[name])


def axis(name: str) -> Any:
    return property(lambda result: result.axes[name])


def setting(name: str) -> Any:
    """From `metadata`; None where an older file lacks it."""
    return property(lambda result: result.metadata.get(name))


def part(name: str) -> Any:
    """None where the study did not make it."""
    return property(lambda result: result.parts.get(name))
