"""Checkpoints for Lightning's `Trainer`. Each is one file, so its mark is inside it."""

from __future__ import annotations

import functools
import inspect
import json
import os
import re
import signal
import sys
import zipfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from . import say
from .checkpoints import ORDERS, Checkpoint, Mark, Training, guarded, identify, replaced
from .identity import describe_data, is_a, numbers

MARK_PREFIX = "muster-mark:"
# These run a `fit` of their own, to try settings.
TUNERS = {"LearningRateFinder", "BatchSizeFinder"}


def read_a_checkpoint(path: str) -> Mark | None:
    """Nothing is unpickled. An archive's index comes last, so only a whole one opens."""
    with suppress(OSError, zipfile.BadZipFile, StopIteration, ValueError, TypeError), zipfile.ZipFile(
        path
    ) as file:
        pickle = file.read(next(name for name in file.namelist() if name.endswith("/data.pkl")))
        found = re.search(MARK_PREFIX.encode() + rb"(\{[^{}]*\})", pickle)
        if found and b"optimizer_states" in pickle:
            return Mark(**json.loads(found[1]))
    return None


def savers(trainer: Any) -> list[Any]:
    callbacks = [it for it in trainer.checkpoint_callbacks if is_a(it, {"ModelCheckpoint"})]
    return [it for it in callbacks if not it.save_weights_only and (it.save_top_k or it.save_last)]


def is_per_start(trainer: Any, folder: Path) -> bool:
    """By default the folder is named after the logger's version, which is new in each start."""
    version = trainer.loggers[0].version if trainer.loggers else None
    return folder.name == "checkpoints" and folder.parent.name in (version, f"version_{version}")


def obstacle(trainer: Any) -> str | None:
    strategy = trainer.strategy
    if is_a(strategy, {"DeepSpeedStrategy"}) or not is_a(strategy, {"DDPStrategy", "SingleDeviceStrategy"}):
        return f"muster does not know those of {type(strategy).__name__}"
    if type(strategy.checkpoint_io).__name__ != "TorchCheckpointIO":
        return f"muster does not know those of {type(strategy.checkpoint_io).__name__}"
    return "they are not on a volume" if any("://" in str(it.dirpath) for it in savers(trainer)) else None


def survey(trainer: Any) -> tuple[Mark, list[Checkpoint]] | None:
    if trainer.fast_dev_run or not savers(trainer) or any(is_a(it, TUNERS) for it in trainer.callbacks):
        return None
    if problem := obstacle(trainer):
        say(f"leaving checkpoints to the script: {problem}")
        return None
    folders = [Path(saver.dirpath) for saver in savers(trainer)]
    places = [
        (it.parent.parent, "*/checkpoints/**/*.ckpt") if is_per_start(trainer, it) else (it, "**/*.ckpt")
        for it in folders
    ]
    model, data = trainer.lightning_module, trainer.fit_loop._data_source.instance
    arguments = [
        [trainer.max_epochs, trainer.max_steps, trainer.accumulate_grad_batches],
        [numbers(dict(getattr(holder, "hparams", {}))) for holder in (model, data)],
        describe_data(getattr(data, "dataset", None)),
    ]
    mark = identify(str(places[0][0]), model, data, arguments, trainer.world_size)
    is_first_start = mark.start == 0 and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
    files = (
        set() if is_first_start else {str(file) for root, pattern in places for file in root.glob(pattern)}
    )
    # `last.ckpt` often repeats another.
    marks = {read_a_checkpoint(file): file for file in sorted(files, reverse=True)}
    return mark, [Checkpoint(file, found) for found, file in marks.items() if found]


def patch_trainer(module: ModuleType) -> None:
    run, package = module.Trainer._run, module.__name__[: -len(".trainer.trainer")]

    @functools.wraps(run)
    def run_with_checkpoints(trainer: Any, *arguments: Any, **keywords: Any) -> Any:
        if trainer.state.fn != "fit" or not ORDERS.exists():
            return run(trainer, *arguments, **keywords)
        version, connector = sys.modules[package].__version__, getattr(trainer, "_checkpoint_connector", None)
        restore = getattr(connector, "_restore_modules_and_callbacks", None)
        if not restore or not version.startswith("2."):
            say(f"leaving checkpoints to the script: muster knows Lightning 2, and this is {version}")
            return run(trainer, *arguments, **keywords)

        # By then the ranks have met, and the model and the folders are known.
        def choose_and_restore(path: Any = None, *others: Any, **named: Any) -> Any:
            training = Training.begin(
                trainer.global_rank,
                trainer.world_size,
                lambda: survey(trainer),
                read_a_checkpoint,
                not path,
            )
            if not training:
                return restore(path, *others, **named)
            watcher = Watcher(trainer, training, package, patches)
            if not training.resumed:
                return restore(path, *others, **named)
            return watcher.resume(restore, training.resumed)

        with ExitStack() as patches:
            patches.enter_context(replaced(connector, "_restore_modules_and_callbacks", choose_and_restore))
            return run(trainer, *arguments, **keywords)

    module.Trainer._run = run_with_checkpoints


def has_stopped_early(trainer: Any) -> bool:
    stoppers = trainer.early_stopping_callbacks
    return bool(trainer.should_stop) and any(0 < it.wait_count >= it.patience for it in stoppers)


class Watcher:
    """Stands in for some of one trainer's methods, for one call of `fit`."""

    def __init__(self, trainer: Any, training: Training, package: str, patches: ExitStack) -> None:
        self.trainer, self.training = trainer, training
        self.sigterm = sys.modules[f"{package}.utilities.exceptions"].SIGTERMException
        self.had_handler = signal.getsignal(signal.SIGTERM) not in (signal.SIG_DFL, None)
        self.is_extra = False
        self.dumped: Mark | None = None
        wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
            (trainer._checkpoint_connector, "dump_checkpoint", self.dump),
            (trainer.strategy.checkpoint_io, "save_checkpoint", self.write),
            (trainer.fit_loop.epoch_loop, "on_advance_end", self.end_batch),
            (trainer.fit_loop, "on_advance_end", self.end_epoch),
        ]
        for holder, name, wrapper in wrappers:
            patches.enter_context(replaced(holder, name, functools.partial(wrapper, getattr(holder, name))))
        patches.callback(training.withdraw)
        patches.push(lambda error, *_: None if error else training.note_the_end())

    def resume(self, restore: Callable[..., None], checkpoint: Checkpoint) -> None:
        trainer = self.trainer
        # In a new folder, Lightning would forget which checkpoints were the best so far.
        before = next((it for it in Path(checkpoint.path).parents if it.name == "checkpoints"), None)
        for saver in trainer.checkpoint_callbacks:
            if before and is_per_start(trainer, Path(getattr(saver, "dirpath", None) or "")):
                saver.dirpath = str(before)
        # This run wrote the file, and its hyperparameters may be of any class.
        trusted = {"weights_only": False} if "weights_only" in inspect.signature(restore).parameters else {}
        restore(checkpoint.path, **trusted)
        trainer.should_stop = checkpoint.mark.is_final
        loop = trainer._checkpoint_connector._loaded_checkpoint["loops"]["fit_loop"]
        has_loader_state = any(loop["state_dict"].get("combined_loader", []))
        is_within_epoch = not loop["epoch_loop.batch_progress"]["is_last_batch"]
        self.training.announce_resuming(checkpoint, is_within_epoch and not has_loader_state)

    def dump(self, dump: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        content, trainer = dump(*arguments, **keywords), self.trainer
        self.dumped = None
        if "optimizer_states" in content:
            self.dumped = self.training.mark._replace(
                step=trainer.global_step, is_extra=self.is_extra, is_final=has_stopped_early(trainer)
            )
            content["muster"] = MARK_PREFIX + json.dumps(self.dumped._asdict())
        return content

    def write(self, write: Callable[..., None], content: Any, path: Any, *others: Any, **named: Any) -> None:
        if "://" in str(path):
            return write(content, path, *others, **named)
        # Lightning copies its file into place from /tmp, so a kill would tear the one that it replaces.
        temporary = Path(path).with_name(f".{Path(path).stem}.part")
        write(content, str(temporary), *others, **named)
        temporary.replace(path)
        if self.dumped:
            self.replace_the_last_checkpoint(Checkpoint(str(path), self.dumped))

    @guarded
    def replace_the_last_checkpoint(self, checkpoint: Checkpoint) -> None:
        folders = [Path(saver.dirpath) for saver in savers(self.trainer)]
        # A later start would not find a checkpoint that the script has saved elsewhere.
        if set(folders).isdisjoint(Path(checkpoint.path).parents):
            return
        self.training.note_the_checkpoint(checkpoint)
        for extra in self.training.extras_replaced_by(checkpoint):
            Path(extra).unlink(missing_ok=True)

    def end_batch(self, end: Callable[..., None], *arguments: Any) -> None:
        end(*arguments)
        loop = self.trainer.fit_loop.epoch_loop
        # A checkpoint holds no gradients, and a resumed run would skip what ends the epoch.
        if not loop._should_accumulate() and not loop.done:
            self.stop_if_asked()

    def end_epoch(self, end: Callable[[], None]) -> None:
        end()
        self.stop_if_asked()

    def stop_if_asked(self) -> None:
        trainer, training = self.trainer, self.training
        has_handler = self.had_handler or not is_a(signal.getsignal(signal.SIGTERM), {"_HandlersCompose"})
        if not training.agree_on_a_stop(trainer.global_step, has_handler):
            return
        # A script that resumes by itself looks for its `last.ckpt`.
        last = next((saver for saver in savers(trainer) if saver.save_last is True), None)
        if last:
            with replaced(last, "_save_checkpoint", lambda _, path: trainer.save_checkpoint(path)):
                last._save_last_checkpoint(trainer, last._monitor_candidates(trainer))
        elif not self.dumped or self.dumped.step != trainer.global_step:
            self.is_extra = True
            trainer.save_checkpoint(
                os.path.join(savers(trainer)[0].dirpath, f"muster-{trainer.global_step}.ckpt")
            )
            self.is_extra = False
        training.say(f"saved {training.saved and training.saved.path} for the stop")
        training.has_claim = False
        # This is how Lightning itself leaves `fit` after SIGTERM, but that exits 0.
        trainer._signal_connector.received_sigterm = True
        raise self.sigterm(128 + signal.SIGTERM)
