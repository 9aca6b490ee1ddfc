"""What the frameworks share: which checkpoint is this training's, and at which step the ranks stop.

No signal handler is involved. While a rank holds a claim, a planned stop sends it no SIGTERM, and makes
the file `stop` instead. So any other SIGTERM ends it at once, even in a collective, as without muster.
"""

from __future__ import annotations

import functools
import json
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_ISVTX
from typing import Any, Callable, List, NamedTuple, Optional, Tuple

from . import STATE, say
from .identity import digest, glimpse, place_in_loops

# The agent writes it for each start, unless `checkpoints.auto` is false.
ORDERS = Path(STATE, "checkpoints.json")
STOP = Path(STATE, "stop")
LAST_CHECKPOINT = Path(STATE, "last-checkpoint.json")
# How long a rank waits for the others at its first try to stop, and at its last. Each try doubles it.
FIRST_PATIENCE, LAST_PATIENCE = 0.1, 10.0
MOST_CANDIDATES = 8
# In a checkpoint that is a folder: its mark, and once it is complete, the sum of the losses so far.
MARK_FILE = "muster.json"


class Mark(NamedTuple):
    """What muster adds to a checkpoint."""

    run: str
    # Two hashes name the call. Each has its kind: the folder, the model's shapes and the loops' variables.
    # This one adds its data and the process's arguments, which may have something random in them.
    call: str
    # This one adds the calls of that kind before it in its start.
    turn: str
    # A hash of the arguments and the data, which may follow from the size.
    arguments: str
    size: int
    start: int
    step: int = 0
    # Whether muster asked for it.
    is_extra: bool = False
    # Whether it was the last step, or early stopping ended it there. A script's stop for a signal is neither.
    is_final: bool = False


class Checkpoint(NamedTuple):
    path: str
    mark: Mark


class Offer(NamedTuple):
    """What rank 0 tells the others as a training begins."""

    mark: Mark
    # Of this training's keys in PyTorch's store.
    name: str
    # Its checkpoints, the newest first, and how many of them may be resumed.
    checkpoints: list[Checkpoint]
    most_candidates: int
    skipped: int


# Gives the training's mark and the whole checkpoints in its folder, unless it is to be left alone.
Survey = Callable[[], Optional[Tuple[Mark, List[Checkpoint]]]]


def write(path: Path, value: object) -> None:
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    temporary.write_text(json.dumps(value))
    temporary.replace(path)


@contextmanager
def replaced(holder: Any, name: str, value: object) -> Iterator[None]:
    own = vars(holder)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        own.pop(name, None)
        own.update(before)


def guarded(function: Callable[..., Any]) -> Callable[..., Any]:
    """An error of muster's own must not end the training. The result is then `None`."""

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            say(f"could not {function.__name__.replace('_', ' ')}: {error!r}")
            return None

    return call


def identify(folder: str, model: Any, data: Any, arguments: object, size: int) -> Mark:
    shapes = [(name, tuple(getattr(it, "ds_shape", it.shape))) for name, it in model.named_parameters()]
    # Only a gang's rank 0 comes here. Processes that each train a model of their own may share a folder.
    copy = int(os.environ.get("RANK", 0))
    kind = digest(os.path.abspath(folder), shapes, copy, place_in_loops())
    exactly = digest(kind, glimpse(data), sys.argv)
    # A file, since a shell script may run one Python after another.
    calls = Path(STATE, f"calls-{kind}-{os.environ.get('TORCHELASTIC_RESTART_COUNT')}")
    calls.touch()
    earlier = calls.read_text().split()
    calls.write_text(" ".join([*earlier, exactly]))
    call, turn = digest(exactly, earlier.count(exactly)), digest(kind, earlier)
    run, start = os.environ["MUSTER_RUN_ID"], int(os.environ["MUSTER_RESTARTS"])
    return Mark(run, call, turn, digest(arguments), size, start)


def mark_file(checkpoint: Checkpoint) -> Path:
    path = Path(checkpoint.path)
    return path / MARK_FILE if path.is_dir() else path


def set_unfinished(checkpoint: Checkpoint, is_unfinished: bool) -> None:
    """It uses the sticky bit, which means nothing on a file. A script that lists files would see one more."""
    with suppress(OSError):
        mode = mark_file(checkpoint).stat().st_mode & ~S_ISVTX
        mark_file(checkpoint).chmod(mode | S_ISVTX * is_unfinished)


def is_of_call(found: Checkpoint, own: Mark) -> bool:
    """A script skips only calls that have returned. So an unfinished one comes again at the same turn."""
    is_unfinished = mark_file(found).stat().st_mode & S_ISVTX != 0
    is_same = found.mark.call == own.call or (found.mark.turn == own.turn and is_unfinished)
    return found.mark.run == own.run and is_same


def is_of(found: Checkpoint, own: Mark) -> bool:
    return is_of_call(found, own) and (found.mark.arguments == own.arguments or found.mark.size != own.size)


@guarded
def make_an_offer(survey: Survey, may_resume: bool) -> Offer | None:
    orders, found = json.loads(ORDERS.read_text()), survey()
    if not found:
        return None
    mark, checkpoints = found
    own = sorted((it for it in checkpoints if is_of(it, mark)), key=lambda it: -it.mark.step)
    others = [it for it in checkpoints if it.mark.run == mark.run and it.mark.start < mark.start]
    resumes = may_resume and orders["resumes"]
    if resumes and others and not own:
        latest = max(others, key=lambda it: mark_file(it).stat().st_mtime)
        say(f"not resuming from {latest.path}, which is of another call, other arguments or other data")
    return Offer(mark, f"muster/{os.urandom(8).hex()}", own, MOST_CANDIDATES * resumes, orders["skipped"])


class Training:
    """One rank's part in one call of `train` or `fit`."""

    def __init__(self, rank: int, size: int, offer: Offer) -> None:
        self.rank, self.size = rank, size
        self.mark, self.name = offer.mark, offer.name
        self.checkpoints = {it.path: it for it in offer.checkpoints}
        self.extras = [it.path for it in offer.checkpoints if it.mark.is_extra]
        self.resumed: Checkpoint | None = None
        self.saved: Checkpoint | None = None
        self.claim = Path(STATE, f"claim-{os.getpid()}")
        self.has_claim = False
        self.patience = FIRST_PATIENCE

    @classmethod
    def begin(
        cls, rank: int, size: int, survey: Survey, read: Callable[[str], Mark | None], may_resume: bool
    ) -> Training | None:
        """All ranks call it together. Rank 0 alone decides, and each checks that it can `read` the result."""
        distributed = sys.modules["torch"].distributed
        offers = [make_an_offer(survey, may_resume) if rank == 0 else None]
        if size > 1 and not (distributed.is_initialized() and distributed.get_world_size() == size):
            if offers[0]:
                say("leaving checkpoints to the script, since its ranks are not one PyTorch process group")
            return None
        if size > 1:
            distributed.broadcast_object_list(offers, src=0)
        if offers[0] is None:
            return None
        training, candidates = cls(rank, size, offers[0]), offers[0].checkpoints[: offers[0].most_candidates]
        views = [[guarded(read)(it.path) == it.mark for it in candidates]] * size
        if size > 1 and candidates:
            distributed.all_gather_object(views, views[0])
        shared = [it for place, it in enumerate(candidates) if all(view[place] for view in views)]
        if shared:
            training.resumed = shared[min(offers[0].skipped, len(shared) - 1)]
        elif candidates:
            training.say(
                f"starting over, since not all ranks can see {candidates[0].path}: use a shared volume"
            )
        return training

    def say(self, text: str) -> None:
        if self.rank == 0:
            say(text)

    def announce_resuming(self, checkpoint: Checkpoint, loses_place_in_data: bool) -> None:
        warning = "; the place in the data cannot be restored, so some samples of this epoch may repeat"
        self.say(f"resuming from {checkpoint.path}{warning * loses_place_in_data}")
        self.note_the_checkpoint(checkpoint)

    @guarded
    def note_the_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.saved = self.checkpoints[checkpoint.path] = checkpoint
        if self.rank == 0:
            set_unfinished(checkpoint, True)
            write(LAST_CHECKPOINT, {"path": os.path.abspath(checkpoint.path), "step": checkpoint.mark.step})

    @guarded
    def note_the_end(self) -> None:
        """From now on the script may skip this call, and make another in its place."""
        if self.rank == 0:
            for it in self.checkpoints.values():
                set_unfinished(it, False)

    def extras_replaced_by(self, checkpoint: Checkpoint) -> list[str]:
        extras, self.extras = self.extras, []
        return [path for path in extras if os.path.abspath(path) != os.path.abspath(checkpoint.path)]

    def has_saved(self, step: int) -> bool:
        return self.saved is not None and self.saved.mark.step == step

    def store(self) -> Any:
        return sys.modules["torch"].distributed.distributed_c10d._get_default_store()

    def arrive(self, place: str) -> bool:
        """Says whether this rank is the last to come here, and then tells those that wait."""
        is_last = self.store().add(f"{self.name}/{place}", 1) % self.size == 0
        return is_last and self.decide(place, "all")

    def decide(self, place: str, verdict: str) -> bool:
        """Only the first verdict counts."""
        return bool(self.store().compare_set(f"{self.name}/{place}/verdict", "", verdict) == b"all")

    def meet(self, place: str, patience: float) -> bool:
        """Whether all ranks come here in time. Those that come get one answer, and no collective is used."""
        if self.size == 1 or self.arrive(place):
            return True
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline and not self.store().check([f"{self.name}/{place}/verdict"]):
            time.sleep(0.005)
        return self.decide(place, "some")

    @guarded
    def agree_on_a_stop(self, step: int, script_handles_sigterm: bool) -> bool:
        """Call it between two steps. It costs one look at a file until a stop is asked for."""
        if script_handles_sigterm or self.patience > LAST_PATIENCE:
            self.withdraw()
        elif not self.has_claim:
            self.claim.touch()
            self.has_claim = True
        if not (self.has_claim and STOP.exists()):
            return False
        # A rank that missed the file is in the next step by now, and needs this one to go on too.
        patience, self.patience = self.patience, self.patience * 2
        return self.meet(f"stop/{step}", patience)

    @guarded
    def withdraw(self) -> None:
        """Ends the claim, and sends the SIGTERM that the agent has held back for it."""
        if self.has_claim:
            self.has_claim = False
            self.claim.unlink()
            if STOP.exists():
                os.kill(os.getpid(), signal.SIGTERM)
