"""Tells one call of `train` or `fit` from another, as far as can be done without running the user's code."""

from __future__ import annotations

import dis
import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from inspect import CO_OPTIMIZED
from itertools import islice
from types import FrameType
from typing import Any

from .imports import LIBRARIES

# Two folds of twenty differ in one of this many evenly spaced samples. Within a sample, fewer values will do.
SAMPLES, VALUES = 32, 8
DEPTH, MOST_VALUES = 6, 20_000
PLAIN = (str, int, float, os.PathLike)


def digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode(errors="replace")).hexdigest()[:16]


def is_a(value: object, names: set[str]) -> bool:
    return any(kind.__name__ in names for kind in type(value).__mro__)


def numbers(arguments: dict[str, Any]) -> object:
    """Text is left out, since names and folders often have the time in them."""
    return sorted((name, it) for name, it in arguments.items() if isinstance(it, (int, float)))


def describe_data(dataset: Any) -> object:
    """Its length, and which rows of another it has."""
    rows: Any = getattr(dataset, "_indices", None)
    rows = rows.column(0).to_pylist() if hasattr(rows, "column") else getattr(dataset, "indices", None)
    try:
        return len(dataset), sum(int(row) ** 2 for row in ([] if rows is None else rows))
    except (TypeError, ValueError, NotImplementedError):
        return None


def open_up(value: Any, width: int) -> Any:
    """Gives a plain value, a sequence, a dict or nothing."""
    if is_a(value, {"DataFrame", "Series"}):
        return value.iloc[:: len(value) // width or 1].to_numpy()
    if hasattr(type(value), "from_parquet") and hasattr(type(value), "__len__"):
        return value.with_format("arrow")[:: len(value) // width or 1].to_pydict()
    if is_a(value, {"ndarray", "generic", "Tensor"}):
        return value if value.shape else value.item()
    if isinstance(value, (*PLAIN, list, tuple, range, dict)):
        return value
    is_data = hasattr(type(value), "__getitem__") or is_a(value, {"DataLoader", "LightningDataModule"})
    return vars(value) if is_data else None


def values_in(holder: Any, width: int, depth: int) -> Iterator[str]:
    """It gives one text for each thing that it visits, so that the caller can limit the work."""
    value, parts = None, []
    with suppress(Exception):
        value = open_up(holder, width)
        if isinstance(value, dict):
            parts = list(islice(value.values(), SAMPLES))
        elif not isinstance(value, PLAIN):
            parts = list(value[:: len(value) // width or 1])
            width = VALUES if len(parts) > VALUES else width
    yield str(value)[:200] if isinstance(value, PLAIN) else ""
    for part in parts if depth else []:
        yield from values_in(part, width, depth - 1)


def glimpse(data: Any) -> object:
    """Some values that a dataset holds. Asking it for a sample could draw a random number or open a file."""
    return list(islice(values_in(data, SAMPLES, DEPTH), MOST_VALUES))


def loop_variables(frame: FrameType) -> Iterator[str]:
    """Those of the `for` loops that the frame is within."""
    instructions = list(dis.get_instructions(frame.f_code))
    for place, loop in enumerate(instructions):
        if loop.opname != "FOR_ITER" or not loop.offset < frame.f_lasti < loop.argval:
            continue
        for it in instructions[place + 1 :]:
            if it.opname.startswith("STORE_"):
                # Since Python 3.13, one instruction may name two variables.
                yield from it.argval[: it.opname.count("STORE_")] if type(it.argval) is tuple else [it.argval]
            if not it.opname.startswith(("STORE_", "UNPACK_", "EXTENDED_")) or "LOAD_" in it.opname:
                break


def loop_values(frame: FrameType) -> list[object]:
    names = list(loop_variables(frame))
    variables = frame.f_locals if names else {}
    values = [variables.get(name) for name in names]
    # Before Python 3.13 the frame keeps this copy, which would keep a deleted model alive.
    # A fourth reference is the script's own, from `locals()`.
    if frame.f_code.co_flags & CO_OPTIMIZED and type(variables) is dict and sys.getrefcount(variables) <= 3:
        variables.clear()
    return values


def place_in_loops() -> list[object]:
    """Such as the number of a fold, which stays the same if a restarted script skips the folds before it."""
    frame: FrameType | None = sys._getframe()
    values = []
    while frame:
        if not frame.f_code.co_filename.startswith((*LIBRARIES, "<frozen")):
            values += loop_values(frame)
        frame = frame.f_back
    return [it for it in values if isinstance(it, PLAIN) or is_a(it, {"generic"})]
