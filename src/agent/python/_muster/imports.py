"""Learns which of a rank's imports a standby could do before the script has begun, with the same result.

The list ends at the first import of which that is in doubt.
"""

from __future__ import annotations

import marshal
import os
import site
import sys
import time
from _imp import source_hash
from importlib.machinery import ExtensionFileLoader, SourceFileLoader

from . import around_loading
from .reading import load_watched

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator
    from importlib.machinery import ModuleSpec
    from types import FrameType, ModuleType
    from typing import Any

# The standard library, what is installed, and this package. All other code is the user's.
LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in [
        os.path.dirname(os.__file__),
        os.path.dirname(__file__),
        site.getusersitepackages(),
        *site.getsitepackages(),
        *(folder for folder in sys.path if folder.endswith(("/lib-dynload", "-packages"))),
    ]
)
ORDINARY_FILES = (
    "/dev/null",
    "/dev/zero",
    "/dev/random",
    "/dev/urandom",
    "/dev/shm/",
    "/dev/pts/",
    "/dev/tty",
)
# How to read the state of each global generator of random numbers.
GENERATORS: dict[str, Callable[[ModuleType], object]] = {
    "random": lambda module: module.getstate(),
    "numpy.random": lambda module: (module.get_state()[1].tobytes(), module.get_state()[2:]),
    "torch": lambda module: module.get_rng_state().tolist(),
}
CHANGES = (
    b"environ.setdefault(",
    b"environ.update(",
    b"environ.pop(",
    b"putenv(",
    b"load_dotenv(",
    b"chdir(",
    b"sys.path.insert(",
    b"sys.path.append(",
)
SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/")
# The list is checked and written out whenever this much more would be saved by it.
WORTHWHILE_SECONDS = 0.05


def names_in(module: object) -> dict[str, Any]:
    """Read so that no lazy module wakes up."""
    try:
        return object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}


def file_of(module: object) -> str:
    file = names_in(module).get("__file__")
    # Before Python 3.9, the script's own path may be relative.
    return file if isinstance(file, str) and (file[:1] == "/" or module is sys.modules["__main__"]) else ""


def is_users(module: object) -> bool:
    file = file_of(module)
    return bool(file) and not file.startswith(LIBRARIES)


def connections() -> set[str]:
    """The process's devices, sockets and children."""
    found = set()
    for descriptor in os.listdir("/proc/self/fd"):
        try:
            found.add(os.readlink(f"/proc/self/fd/{descriptor}"))
        except OSError:
            continue
    found = {it for it in found if it.startswith(("/dev/", "socket:")) and not it.startswith(ORDINARY_FILES)}
    if os.path.exists("/proc/thread-self/children"):
        with open("/proc/thread-self/children") as children:
            found.update(children.read().split())
    return found


def has_patched_library() -> bool:
    """Whether the order of imports may matter, since a function or a class has been replaced."""
    spaces = {name: names_in(it) for name, it in sys.modules.copy().items() if file_of(it)}
    users = {name for name in spaces if is_users(sys.modules[name])} | {"__main__"}

    def definitions(names: Iterable[str]) -> Iterator[Any]:
        held = (it for name in names for it in list(spaces.get(name, {}).values()))
        return (it for it in held if type(it) in (type, type(file_of)))

    # By one of the user's, which a later import may copy; or after the script has copied it.
    return any(it.__module__ in users for it in definitions(spaces.keys() - users)) or any(
        spaces.get(it.__module__, {}).get(it.__qualname__, it) is not it
        for it in definitions(users)
        if it.__module__ not in users
    )


def content_hash(file: str) -> bytes | None:
    """Unlike a file's time, it is the same in every pod."""
    try:
        with open(file, "rb") as source:
            return source_hash(0, source.read())
    except OSError:
        return None


def first_change(file: str) -> float:
    """The first line that looks as if it changed the settings, though it may do so only in a later start."""
    with open(file, "rb") as source:
        for number, line in enumerate(source, 1):
            code = line.partition(b"#")[0].replace(b" ", b"").replace(b"==", b"")
            if b"]=" in code.partition(b"environ[")[2] or any(call in code for call in CHANGES):
                return number
    return float("inf")


def running_lines() -> dict[str, int]:
    """For each file that is being run, the furthest line that it is at."""
    lines: dict[str, int] = {}
    frame: FrameType | None = sys._getframe()
    while frame:
        file = os.path.abspath(frame.f_code.co_filename)
        lines[file], frame = max(lines.get(file, 0), frame.f_lineno), frame.f_back
    return lines


def users_files() -> list[str]:
    return [os.path.abspath(file_of(it)) for it in sys.modules.copy().values() if is_users(it)]


class Snapshot:
    """The process just before or just after an import."""

    def __init__(self) -> None:
        self.variables, self.folder, self.path = dict(os.environ), os.getcwd(), sys.path[:]
        self.modules, self.connections = sys.modules.copy(), connections()
        self.generators = {
            name: read(self.modules[name]) for name, read in GENERATORS.items() if self.has(name)
        }
        torch = self.modules.get("torch")
        self.tensors = torch and self.has("torch") and (torch.get_default_dtype(), torch.is_grad_enabled())

    def has(self, name: str) -> bool:
        # A module is listed before it is loaded, and has only Python's own names then.
        return name in self.modules and any(not key.startswith("_") for key in vars(self.modules[name]))

    def settings(self) -> object:
        """What a script may change, and a library may read as it is imported."""
        return self.variables, self.folder, self.path, self.tensors or None

    def modules_since(self, earlier: Snapshot) -> dict[str, ModuleType]:
        # `multiprocessing` gives the script this second name.
        return {
            name: self.modules[name]
            for name in self.modules.keys() - earlier.modules.keys() - {"__mp_main__"}
        }

    def generators_used_since(self, earlier: Snapshot) -> set[str]:
        return {name for name, state in earlier.generators.items() if self.generators.get(name) != state}


class Recorder:
    def __init__(self, file: str) -> None:
        self.file, self.pid = file, os.getpid()
        # A file's time comes from a coarser clock.
        self.began = time.time() - 0.02
        # Each import, with the variables that it used.
        self.imports: list[tuple[str, set[str]]] = []
        self.unwritten_seconds = 0.0
        # True during each import too, which keeps the imports within it off the list.
        self.has_ended = False
        self.first_folder: str | None = None
        self.scripts_generators: set[str] = set()
        # The list holds only for these versions of the user's files.
        self.sources: dict[str, bytes | None] = {}
        self.first_changes: dict[str, float] = {}
        # The files that the imports have read.
        self.read: set[str] = set()
        self.last = Snapshot()

    def watch(self, name: str, spec: ModuleSpec | None) -> None:
        if self.has_ended or not spec or not (spec.origin or "").startswith(LIBRARIES):
            return
        if isinstance(spec.loader, (SourceFileLoader, ExtensionFileLoader)):
            around_loading(spec, self.load)

    def load(self, load: Callable[[ModuleType], None], module: ModuleType) -> None:
        if self.has_ended:
            return load(module)
        name, began, self.has_ended = module.__name__, time.time(), True
        try:
            before: Snapshot | None = Snapshot()
        except Exception:
            before = None
        variables, opened = load_watched(load, module)
        try:
            if (
                before
                and not self.has_script_interfered(before)
                and not self.may_script_interfere()
                and not self.has_read_scripts_file(opened, began)
                and self.was_harmless(before, after := Snapshot())
            ):
                self.last = after
                self.add(name, variables, time.time() - began)
        except Exception:
            self.has_ended = True

    def has_script_interfered(self, now: Snapshot) -> bool:
        # Python puts the script's folder first only after `sitecustomize` has run.
        if self.first_folder is None and now.path[1:] == self.last.path:
            self.first_folder, self.last.path = now.path[0], now.path
        self.scripts_generators |= now.generators_used_since(self.last)
        has_alias = any(
            name != getattr(it, "__name__", None) for name, it in now.modules_since(self.last).items()
        )
        # Once a device is open, an import that uses it no longer shows.
        has_device = any(name.startswith("/dev/") for name in now.connections)
        return has_alias or has_device or now.settings() != self.last.settings() or os.getpid() != self.pid

    def may_script_interfere(self) -> bool:
        """As one does that sets a variable above this import, but only when it resumes."""
        lines, files = running_lines(), [file for file in users_files() if file.endswith(".py")]
        self.first_changes.update((it, first_change(it)) for it in files if it not in self.first_changes)
        return any(self.first_changes[file] < lines.get(file, float("inf")) for file in files)

    def has_read_scripts_file(self, opened: set[str], began: float) -> bool:
        """Whether an import opened a file that was written between the process's start and its own."""
        files = {it for it in map(os.path.abspath, opened) if not it.startswith(LIBRARIES + SYSTEM_FOLDERS)}
        files = {it for it in files if not it.endswith((".py", ".pyc")) and not os.path.isdir(it)}
        self.read |= files
        return any(os.path.exists(it) and self.began <= os.path.getmtime(it) < began for it in files)

    def was_harmless(self, before: Snapshot, after: Snapshot) -> bool:
        return (
            after.connections <= before.connections
            and not any(map(is_users, after.modules_since(before).values()))
            and not after.generators_used_since(before) & self.scripts_generators
        )

    def add(self, name: str, variables: set[str], seconds: float) -> None:
        self.unwritten_seconds += seconds
        is_worthwhile = self.unwritten_seconds >= WORTHWHILE_SECONDS
        if is_worthwhile and has_patched_library():
            return
        self.imports.append((name, variables))
        self.has_ended = False
        if is_worthwhile:
            self.write()

    def write(self) -> None:
        self.unwritten_seconds = 0.0
        self.sources.update((it, content_hash(it)) for it in users_files() if it not in self.sources)
        with open(f"{self.file}.{self.pid}", "wb") as file:
            marshal.dump((self.first_folder or "", self.imports, self.sources), file)
        os.replace(file.name, self.file)
