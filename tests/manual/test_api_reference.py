"""docs/reference/api.md is current, and leaves nothing public unexplained."""

import inspect
import re

import pytest

import asyncloader as al
from tools import api_reference, surface

PUBLIC = [thing for module in surface.MODULES for thing in surface.names(module).values()]
CLASSES = [*filter(inspect.isclass, dict.fromkeys(PUBLIC)), *surface.RETURNED]


def test_the_page_is_what_the_docstrings_give():
    written = api_reference.PAGE.read_text(encoding="utf-8")
    assert written == api_reference.render(), "Run: python -m tools.api_reference"


def test_every_public_name_has_a_docstring():
    things = [*surface.MODULES, *PUBLIC, *surface.RETURNED]
    assert [thing for thing in things if not surface.docstring(thing)] == []


def arguments(function):
    return [parameter.partition("=")[0] for parameter in surface.parameters(function)]


def explained_by_its_class(cls, member):
    """An attribute may keep an argument of its name, or be described in the class's docstring."""
    if member.function or isinstance(getattr(cls, member.name, None), property):
        return False
    if cls.__name__ == "Options":
        return member.name in arguments(al.DataLoader)
    if cls not in surface.RETURNED and member.name in arguments(cls):
        return True
    return any(f"`{member.name}`" in (base.__doc__ or "") for base in cls.__mro__)


@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.__name__)
def test_every_public_member_has_a_docstring(cls):
    bare = [member for member in surface.members(cls) if not member.doc]
    assert [member.name for member in bare if not explained_by_its_class(cls, member)] == []


def test_a_list_of_arguments_has_all_of_them_and_no_others():
    listing = [thing for thing in PUBLIC if "\nArgs:\n" in surface.docstring(thing)]
    assert al.DataLoader in listing
    for thing in listing:
        listed = re.findall(r"^    (\w+): ", surface.docstring(thing), re.MULTILINE)
        assert listed == [name for name in arguments(thing) if name != "*"], thing
