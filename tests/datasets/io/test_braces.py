import pytest

import asyncloader as al
from asyncloader._util import filenames
from asyncloader.errors import OptionError


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("s-{008..010}.tar", ["s-008.tar", "s-009.tar", "s-010.tar"]),
        ("{8..10}", ["8", "9", "10"]),
        ("{0..10}", [str(n) for n in range(11)]),
        ("{2..1}{b,a}", ["2b", "2a", "1b", "1a"]),
        ("x{,y{1..2}}", ["x", "xy1", "xy2"]),
        ("{id}-{a,b", ["{id}-{a,b"]),
    ],
)
def test_braces_expand_in_the_order_written(pattern, names):
    assert list(filenames.expand([pattern])) == names


@pytest.mark.parametrize(
    "pattern", ["{0..99999999999999999999999}", "{a,b}" * 30, "{0..9999}{0..9999}", "{a," * 5000]
)
def test_a_huge_expansion_is_refused(pattern):
    with pytest.raises(OptionError, match="more than"):
        al.datasets.FileDataset(pattern)


def test_a_name_with_braces_is_itself_and_braces_combine_with_globs(tmp_path):
    for name in ("{a,b}", "a", "b"):
        (tmp_path / name).write_text(name)
    assert list(al.datasets.FileDataset(tmp_path / "{a,b}")) == [b"{a,b}"]
    assert list(al.datasets.FileDataset(tmp_path / "{b,a}*")) == [b"b", b"a"]
