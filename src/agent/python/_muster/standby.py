"""A rank's next process: it imports what the running one did, and waits before the script's first line."""

from __future__ import annotations

import gc
import marshal
import os
import sys
import time
from importlib import import_module, invalidate_caches
from importlib.machinery import PathFinder

from . import say
from .imports import LIBRARIES, Recorder, content_hash, file_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from importlib.machinery import ModuleSpec

    from . import Finder


def versions(files: Iterable[str]) -> dict[str, tuple[float, int] | None]:
    def version(file: str) -> tuple[float, int] | None:
        try:
            found = os.stat(file)
        except OSError:
            return None
        return found.st_mtime, found.st_size

    return {file: version(file) for file in files}


def origin(spec: ModuleSpec | None) -> str | None:
    return (spec.origin or "a folder") if spec else None


def is_shadowed(origins: dict[str, str | None], first_folder: str) -> bool:
    """Whether a name that was looked up would now lead to the user's own file."""
    invalidate_caches()
    path = [first_folder, *sys.path] if first_folder else sys.path
    folders = [it for it in path if os.path.isdir(it) and not os.path.join(it, "").startswith(LIBRARIES)]
    names = {entry.partition(".")[0] for folder in folders for entry in os.listdir(folder)}
    return any(origin(PathFinder.find_spec(name, path)) != origins[name] for name in names & origins.keys())


def await_release() -> tuple[list[str], list[str], dict[str, str]]:
    """The agent sends the start's whole command, its added arguments and the variables to set."""
    with open(0, "rb", closefd=False) as pipe:
        items = [os.fsdecode(item) for item in pipe.read().split(b"\0")]
    if items.pop() != "go":
        os._exit(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    words, added, variables = ([item[1:] for item in items if item[0] == kind] for kind in "wav")
    return words, added, dict(variable.split("=", 1) for variable in variables)


def stand_by(recorder: Recorder, finder: Finder) -> None:
    with open(recorder.file, "rb") as file:
        first_folder, imports, recorder.sources = marshal.load(file)
    given, origins, began = dict(os.environ), {}, time.time()

    def note(name: str, spec: ModuleSpec | None) -> None:
        if spec and spec.origin and not spec.origin.startswith(LIBRARIES):
            raise SystemExit
        origins[name] = origin(spec)

    finder.watchers.append(note)
    # The running rank's list stays as it is until the release.
    list_file, recorder.file = recorder.file, recorder.file + ".standby"
    try:
        for name, needed in imports:
            # A pod that has yet to join its gang lacks such variables as RANK.
            if not needed <= os.environ.keys():
                break
            import_module(name)
        problem = "a library acts differently before the script has begun" if recorder.has_ended else None
    except BaseException:
        problem = "a library cannot be imported before the script has begun"
    finder.watchers.remove(note)
    # A folder changes when a package is added to it. A file may also have changed during the imports.
    code = [*LIBRARIES[2:], *filter(None, map(file_of, sys.modules.copy().values()))]
    imported = versions([*code, *recorder.read])
    if any(began <= os.path.getmtime(file) <= time.time() for file in code if imported[file]):
        problem = "a library has changed on disk"
    # Otherwise the script's first steps would pay for this.
    gc.collect()

    words, added, variables = await_release()
    if versions(imported) != imported:
        problem = "a library has changed on disk"
    elif any(content_hash(file) != known for file, known in recorder.sources.items()):
        problem = "the job's code has changed"
    elif is_shadowed(origins, first_folder):
        problem = "a file of the job's has the name of a library"
    if problem:
        os.remove(list_file)
        say(f"starting cold, since {problem}")
        os.execvpe(words[0], words, {**given, **variables, "MUSTER_IMPORTS": f"{os.getppid()}:{list_file}"})
    os.environ.update(variables)
    sys.argv += added
    getattr(sys, "orig_argv", []).extend(added)
    recorder.file = list_file
    recorder.last.variables.update(variables)
