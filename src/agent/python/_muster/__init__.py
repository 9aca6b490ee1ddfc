"""The only code of muster's inside a rank: checkpoints for two frameworks, and warm starts.

It needs Python 3.8, and only the standard library. Until the script has begun it imports next to nothing,
so that every name still means what it would without muster.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

# The agent and the ranks of one start talk through the files in this folder.
STATE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "state")

# For each module to patch, the module of ours that does it and the function there.
PATCHES = {
    "transformers.training_args": ("transformers_trainer", "patch_arguments"),
    "transformers.trainer_utils": ("transformers_trainer", "patch_utilities"),
    "transformers.trainer": ("transformers_trainer", "patch_trainer"),
    "lightning.pytorch.trainer.trainer": ("lightning_trainer", "patch_trainer"),
    "pytorch_lightning.trainer.trainer": ("lightning_trainer", "patch_trainer"),
}


def say(text: str) -> None:
    """Writes a line to the rank's log. The break before it ends a progress bar's line."""
    os.write(2, f"\nmuster: {text}\n".encode(errors="replace"))


def around_loading(
    spec: ModuleSpec, wrapper: Callable[[Callable[[ModuleType], None], ModuleType], None]
) -> None:
    """Has `wrapper` load a module, by the function that it is given."""
    loader = vars(spec.loader)
    load = spec.loader.exec_module  # type: ignore[union-attr]

    def load_once(module: ModuleType) -> None:
        loader.pop("exec_module", None)
        wrapper(load, module)

    loader["exec_module"] = load_once


def load_and_patch(load: Callable[[ModuleType], None], module: ModuleType) -> None:
    name = module.__name__
    load(module)
    file, function = PATCHES[name]
    try:
        getattr(__import__(f"{__name__}.{file}", fromlist=[function]), function)(module)
    except Exception as error:
        say(f"leaving checkpoints to the script, since {name} is not as expected: {error!r}")


class Finder:
    """Finds modules just as the finder after it would, and shows each to the watchers."""

    def __init__(self) -> None:
        self.watchers: list[Callable[[str, ModuleSpec | None], None]] = []

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in PATCHES and not self.watchers:
            return None
        # Another import hook may have come between the two since the start.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = PathFinder.find_spec(name, path, target) if later[:1] == [PathFinder] else None
        if spec and name in PATCHES and isinstance(spec.loader, SourceFileLoader):
            around_loading(spec, load_and_patch)
        for watch in self.watchers:
            watch(name, spec)
        return spec


def start() -> None:
    is_standby = os.environ.pop("MUSTER_STANDBY", None)
    agent, _, list_file = os.environ.pop("MUSTER_IMPORTS", "").partition(":")
    try:
        finder = Finder()
        sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)
        # A parent that did not run this has passed the variable on, and its standby would not wait.
        if is_standby or agent == str(os.getppid()):
            from . import imports, standby

            recorder = imports.Recorder(list_file)
            finder.watchers.append(recorder.watch)
            if is_standby:
                standby.stand_by(recorder, finder)
    except BaseException:
        # A standby must never run the script before its time.
        if is_standby:
            os._exit(1)
        raise
