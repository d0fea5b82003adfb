"""The rows of a data frame that pandas saved as one JSON object, in any of its orientations."""

from collections.abc import Iterable
from typing import Any

INDEX = ""  # This is the key of an index that is not row numbers, as in a CSV file.


def frame_rows(saved: dict[str, Any]) -> Iterable[dict[str, Any]] | None:
    """Return None if the object does not clearly have one of these layouts."""
    data, names = saved.get("data"), saved.get("columns")
    if saved.keys() == {"schema", "data"} and _holds(data, dict):  # orient="table"
        return data if isinstance(saved["schema"], dict) and "fields" in saved["schema"] else None
    if saved.keys() - {"index"} == {"columns", "data"}:  # orient="split"
        if isinstance(data, list) and isinstance(names, list) and _holds(data, list):
            return _split(list(map(str, names)), data, saved.get("index", [0] * len(data)))
    elif _holds(values := list(saved.values()), dict):
        inner = list(values[0])
        if not inner or any(list(value) != inner for value in values):
            return None
        if _are_numbers(inner) and not _are_numbers(saved):  # orient="columns"
            rows = zip(*(column.values() for column in values), strict=True)
            return (dict(zip(saved, row, strict=True)) for row in rows)
        if _are_numbers(saved) and not _are_numbers(inner):  # orient="index"
            return values
    return None


def _split(names: list[str], data: list[Any], index: Any) -> Iterable[dict[str, Any]] | None:
    if not isinstance(index, list) or len(index) != len(data):
        return None
    if not _holds(index, int):
        names, data = [INDEX, *names], [[i, *row] for i, row in zip(index, data, strict=True)]
    if any(len(row) != len(set(names)) for row in data) or len(set(names)) < len(names):
        return None
    return (dict(zip(names, row, strict=True)) for row in data)


def _holds(values: Any, kind: type) -> bool:
    return isinstance(values, list) and set(map(type, values)) == {kind}


def _are_numbers(labels: Iterable[str]) -> bool:
    return all(map(str.isdecimal, labels))
