"""Write docs/reference/api.md from the docstrings: `python -m tools.api_reference`."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tools import surface

PAGE = Path(__file__).parent.parent / "docs" / "reference/api.md"
_WIDTH = 100
_OPENING = """\
# API reference

<!-- Edit the docstrings, not this page, and then run: python -m tools.api_reference -->

Every public name, after `import asyncloader as al`. A name that is not here is private, and may
change. [The other pages](../README.md) explain them by topic."""
_RETURNED = """\
## Returned objects

Public calls give these. Their members are public; their names and constructors are not."""


def render() -> str:
    titles: dict[Any, str] = {cls: cls.__name__ for cls in surface.RETURNED}
    for module in surface.MODULES:
        for name, thing in surface.names(module).items():
            titles.setdefault(thing, f"{surface.prefix(module)}.{name}")  # `Dataset` has two names
    index, sections = ["| module | names |", "|---|---|"], []
    for module in surface.MODULES:
        prefix, names = surface.prefix(module), surface.names(module)
        links = (_link(name, titles[thing]) for name, thing in names.items())
        index.append(f"| {_link(prefix, prefix)} | {', '.join(links)} |")
        sections += [f"## `{prefix}`", surface.docstring(module)]
        for name, thing in names.items():
            if titles[thing] == f"{prefix}.{name}":
                sections += _entry(thing, titles)
    links = (_link(cls.__name__, cls.__name__) for cls in surface.RETURNED)
    index.append(f"| [returned objects](#returned-objects) | {', '.join(links)} |")
    sections.append(_RETURNED)
    for cls in surface.RETURNED:
        sections += [f"### `{cls.__name__}`", *_prose(cls), *_members(cls, titles)]
    return "\n\n".join([_OPENING, "\n".join(index), *sections]) + "\n"


def _link(text: str, title: str) -> str:
    return f"[`{text}`](#{title.replace('.', '').lower()})"


def _entry(thing: Any, titles: dict[Any, str]) -> Iterator[str]:
    yield f"### `{titles[thing]}`"
    if inspect.isclass(thing) and issubclass(thing, Exception):
        bases = (f"`{titles.get(base, base.__name__)}`" for base in thing.__bases__)
        yield f"{surface.docstring(thing)} Derives from {' and '.join(bases)}."
        return
    yield f"```text\n{_signature(thing)}\n```"
    yield from _prose(thing)
    if inspect.isclass(thing):
        yield from _members(thing, titles)


def _signature(thing: Any) -> str:
    listed = ", ".join(surface.parameters(thing))
    if len(line := f"{thing.__name__}({listed})") <= _WIDTH:
        return line
    lines = textwrap.wrap(listed, _WIDTH - 4, break_long_words=False, break_on_hyphens=False)
    return "\n    ".join([f"{thing.__name__}(", *lines]) + "\n)"


def _prose(thing: Any) -> Iterator[str]:
    text, _, arguments = surface.docstring(thing).partition("\n\nArgs:\n")
    yield text
    if arguments:
        entries = re.split(r"^    (\w+): ", arguments, flags=re.MULTILINE)[1:]
        yield _table("argument", dict(zip(entries[::2], entries[1::2], strict=True)))


def _members(cls: type, titles: dict[Any, str]) -> Iterator[str]:
    """A public base class lists what it hands down."""
    bases = [base for base in cls.__mro__[1:] if base in titles]
    inherited = {member.label: member.doc for member in surface.members(bases[0])} if bases else {}
    own = [member for member in surface.members(cls) if inherited.get(member.label) != member.doc]
    if rows := {member.label: member.doc for member in own if member.doc}:
        yield _table("member", rows)
    notes = []
    if plain := [f"`{member.name}`" for member in own if not member.doc]:
        notes.append(f"Attributes: {', '.join(plain)}.")
    known = surface.syntax(bases[0]) if bases else []
    if added := [f"`{text}`" for text in surface.syntax(cls) if text not in known]:
        notes.append(f"Supports {', '.join(added)}.")
    if bases:
        notes.append(f"Has the members of {_link(bases[0].__name__, titles[bases[0]])}.")
    if notes:
        yield " ".join(notes)


def _table(heading: str, rows: dict[str, str]) -> str:
    cells = {name: " ".join(text.split()).replace("|", r"\|") for name, text in rows.items()}
    lines = (f"| `{name}` | {text} |" for name, text in cells.items())
    return "\n".join([f"| {heading} | meaning |", "|---|---|", *lines])


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
