"""Every export has a docstring that names all its parameters, and a place in the API reference."""

import re
from pathlib import Path

import pytest

import torchstress as ts

griffe = pytest.importorskip("griffe")

ROOT = Path(__file__).parents[2]
HOOKS = re.compile(r"extra_repr|on_\w+")  # torch and Lightning call these, and document them


@pytest.fixture(scope="module")
def package():
    return griffe.load("torchstress", search_paths=[ROOT / "src"], allow_inspection=False)


def modules(module):
    yield module
    for member in module.members.values():
        if not member.is_alias and member.is_module:
            yield from modules(member)


def exports(module):
    """The functions and classes in a module's `__all__`, by where they are defined."""
    members = (module[name] for name in (ts.__all__ if module.parent is None else module.exports or ()))
    targets = (member.final_target if member.is_alias else member for member in members)
    return {target.path: target for target in targets if target.is_function or target.is_class}


def parameters(item):
    if item.is_class and "NamedTuple" in map(str, item.bases):
        return {name for name, field in item.attributes.items() if "property" not in field.labels}
    signature = item.members.get("__init__") if item.is_class else item
    return {parameter.name for parameter in getattr(signature, "parameters", ())} - {"self", "cls"}


def faults(item):
    if not item.docstring:
        return ["no docstring"]
    sections = {section.kind.value: section.value for section in item.docstring.parse("google", warnings=False)}
    named = {entry.name.lstrip("*") for entry in sections.get("parameters", ()) if entry.description}
    taken = parameters(item)
    if item.is_function and "parameters" not in sections:  # a short one says it all in a sentence
        return [f"{name} is not named" for name in sorted(taken) if f"`{name}`" not in item.docstring.value]
    found = [f"{name} is not under Args" for name in sorted(taken - named)]
    found += [f"{name} is no parameter" for name in sorted(named - taken) if taken]
    if item.is_function and taken and str(item.returns) != "None" and not sections.keys() & {"returns", "yields"}:
        found.append("no Returns")
    return found


def methods(cls):
    """Public methods and properties, where they are first defined, and overrides that take new parameters."""
    for owner in (cls, *cls.mro()):
        for name, member in owner.members.items():
            if member.is_alias or (name.startswith("_") and name != "__call__") or HOOKS.fullmatch(name):
                continue
            overridden = [base.members[name] for base in owner.mro() if name in base.members]
            if (member.is_function or "property" in member.labels) and not any(
                parameters(member) <= parameters(other) for other in overridden
            ):
                yield member


def test_every_parameter_of_every_export_is_documented(package):
    exported = [item for module in modules(package) for item in exports(module).values()]
    items = {item.path: item for export in exported for item in (export, *(methods(export) if export.is_class else ()))}
    assert "torchstress.core.result.Result.to_csv" in items
    found = [f"{path}: {fault}" for path, item in sorted(items.items()) for fault in faults(item)]
    assert not found, "\n".join(found)


def test_the_check_sees_each_fault():
    source = 'def g(): ...\ndef f(a, *, b) -> int:\n    """Do.\n\n    Args:\n        a: One.\n        c: No.\n    """\n'
    with griffe.temporary_visited_module(source) as module:
        assert faults(module["g"]) == ["no docstring"]
        assert faults(module["f"]) == ["b is not under Args", "c is no parameter", "no Returns"]


def test_every_export_is_in_the_reference(package):
    pages = "\n".join(page.read_text() for page in ROOT.glob("docs/api/*.md"))
    listed = [package.modules_collection[path] for path in re.findall(r"^::: (\S+)", pages, re.MULTILINE)]
    shown = {path for item in listed for path in (exports(item) if item.is_module else [item.path])}
    missing = {path for module in modules(package) for path in exports(module)} - shown
    assert not missing, f"Add to docs/api: {', '.join(sorted(missing))}"
