"""Notes which variables and files an import reads, and leaves nothing in place to slow the training."""

from __future__ import annotations

import builtins
import gc
import io
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

# These go through all variables, and keep only those with a prefix of their own.
FILTERERS = ("tqdm", "fsspec")
# An import makes next to no garbage, and looking for some takes a sixth of its time.
RARELY = 1 << 30


class NotingOpen:
    """A library may keep it, even in a class, where a function would become a method."""

    def __init__(self) -> None:
        self.files: set[str] | None = set()
        self.__wrapped__ = open

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __call__(self, file: Any, *arguments: Any, **keywords: Any) -> Any:
        if self.files is not None and isinstance(file, (str, os.PathLike)):
            self.files.add(os.fsdecode(file))
        return self.__wrapped__(file, *arguments, **keywords)


def load_watched(load: Callable[[ModuleType], None], module: ModuleType) -> tuple[set[str], set[str]]:
    """Returns the variables that the import found and used, and the files that it opened."""
    used, present, encode = set(), set(os.environ), os.environ.encodekey

    def note_and_encode(name: str) -> str:
        caller = sys._getframe(1)
        while caller.f_back and caller.f_globals.get("__name__") in ("os", "collections.abc"):
            caller = caller.f_back
        if not str(caller.f_globals.get("__name__")).startswith(FILTERERS):
            used.add(name)
        return encode(name)

    noting_open, thresholds = NotingOpen(), gc.get_threshold()
    stand_ins = [
        (os.environ, "encodekey", note_and_encode),
        (builtins, "open", noting_open),
        (io, "open", noting_open),
    ]
    originals = [getattr(holder, name) for holder, name, _ in stand_ins]
    for holder, name, stand_in in stand_ins:
        setattr(holder, name, stand_in)
    gc.set_threshold(RARELY)
    try:
        load(module)
    finally:
        # What the library has set itself stays.
        for (holder, name, stand_in), original in zip(stand_ins, originals):
            if getattr(holder, name) is stand_in:
                setattr(holder, name, original)
        if gc.get_threshold()[0] == RARELY:
            gc.set_threshold(*thresholds)
        files, noting_open.files = noting_open.files or set(), None
    return used & present, files
