"""Checkpoints for Transformers' `Trainer` and its subclasses."""

from __future__ import annotations

import functools
import inspect
import json
import os
import shutil
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from . import say
from .checkpoints import (
    MARK_FILE,
    ORDERS,
    Checkpoint,
    Mark,
    Training,
    guarded,
    identify,
    is_of,
    replaced,
    write,
)
from .identity import describe_data, numbers

# Whatever saves it, a checkpoint to resume from has one file of each of these kinds.
NEEDED = [
    ("trainer_state.json",),
    ("*optimizer*", "global_step*"),
    ("*.safetensors", "*model*.bin", "*/adapter_model.*", "pytorch_model_fsdp*", "global_step*"),
]
# Transformers uploads nothing whose name begins with an underscore.
TORN = "_torn"
# After this long, the other ranks are taken not to be saving. Sharded state has barriers of its own.
SAVE_PATIENCE = 30.0


def read_record(folder: Path) -> tuple[Mark, float | None] | None:
    try:
        record = json.loads((folder / MARK_FILE).read_text())
        return Mark(**record["mark"]), record.get("loss_sum")
    except (OSError, ValueError, KeyError, TypeError):
        return None


def read_a_checkpoint(path: str) -> Mark | None:
    """The mark of a checkpoint that was finished, and has what is needed. A script may remove the rest."""
    mark, loss_sum = read_record(Path(path)) or (None, None)
    has_all = all(any(any(Path(path).glob(pattern)) for pattern in kind) for kind in NEEDED)
    return mark if has_all and loss_sum is not None else None


def whole_checkpoints(output: str) -> list[Checkpoint]:
    marks = {str(folder): read_a_checkpoint(str(folder)) for folder in Path(output).glob("checkpoint-*")}
    return [Checkpoint(path, mark) for path, mark in marks.items() if mark]


@guarded
def set_torn_checkpoints_aside(output: str) -> None:
    """Any process may call it at any time, since it touches only what an earlier start of this run left."""

    def torn(pattern: str) -> list[tuple[int, Path]]:
        records = ((read_record(folder), folder) for folder in Path(output).glob(pattern))
        unfinished = [(record[0], folder) for record, folder in records if record and record[1] is None]
        return sorted((mark.start, it) for mark, it in unfinished if mark.run == run and mark.start < start)

    if not ORDERS.exists() or not output:
        return
    run, start = os.environ["MUSTER_RUN_ID"], int(os.environ["MUSTER_RESTARTS"])
    for begun_in, folder in torn("checkpoint-*"):
        aside = folder.with_name(f"{TORN}-{begun_in}-{folder.name}")
        # Another rank may have been first.
        with suppress(FileNotFoundError):
            folder.rename(aside)
            say(f"{folder} was never finished, and is now {aside}")
    for _, folder in torn(f"{TORN}-*")[:-1]:
        shutil.rmtree(folder, ignore_errors=True)


def patch_arguments(module: ModuleType) -> None:
    """A script that looks for its last checkpoint by itself does so once it has its arguments."""
    finish = module.TrainingArguments.__post_init__

    @functools.wraps(finish)
    def finish_and_tidy(arguments: Any) -> None:
        finish(arguments)
        set_torn_checkpoints_aside(arguments.output_dir)

    module.TrainingArguments.__post_init__ = finish_and_tidy


def patch_utilities(module: ModuleType) -> None:
    find = module.get_last_checkpoint

    @functools.wraps(find)
    def tidy_and_find(folder: str) -> Any:
        set_torn_checkpoints_aside(folder)
        return find(folder)

    vars(module)["get_last_checkpoint"] = tidy_and_find


def patch_trainer(module: ModuleType) -> None:
    train, signature = module.Trainer.train, inspect.signature(module.Trainer.train)

    @functools.wraps(train)
    def train_with_checkpoints(trainer: Any, *arguments: Any, **keywords: Any) -> Any:
        call = signature.bind(trainer, *arguments, **keywords)
        is_trial = call.arguments.get("trial") is not None
        if is_trial or not ORDERS.exists():
            return train(trainer, *arguments, **keywords)
        args = trainer.args
        may_resume = not call.arguments.get("resume_from_checkpoint") and "model_path" not in keywords
        training = Training.begin(
            args.process_index,
            args.world_size,
            lambda: survey(trainer, module),
            read_a_checkpoint,
            may_resume,
        )
        with ExitStack() as patches:
            if training:
                watcher = Watcher(trainer, training, module, patches)
                if training.resumed:
                    call.arguments["resume_from_checkpoint"] = training.resumed.path
                    watcher.prepare_to_resume(training.resumed)
            result = train(*call.args, **call.kwargs)
        if training:
            training.note_the_end()
        if training and training.resumed and hasattr(result, "training_loss"):
            result = result._replace(training_loss=result.metrics.get("train_loss", result.training_loss))
        return result

    module.Trainer.train = train_with_checkpoints


def obstacle(trainer: Any, module: ModuleType) -> str | None:
    version = sys.modules["transformers"].__version__
    if not (4, 46) <= tuple(map(int, version.split(".")[:2])) < (6, 0):
        return f"muster knows Transformers 4.46 to 5, and this is {version}"
    if trainer.args.save_only_model:
        return "with save_only_model they lack the optimizer's state"
    try:
        getattr(module, "check_torch_load_is_safe", lambda: None)()
    except ValueError:
        return "this Transformers loads them only with PyTorch 2.6 or later"
    return None


def survey(trainer: Any, module: ModuleType) -> tuple[Mark, list[Checkpoint]] | None:
    args = trainer.args
    if args.save_strategy == "no" and not getattr(args, "enable_jit_checkpoint", False):
        return None
    if problem := obstacle(trainer, module):
        say(f"leaving checkpoints to the script: {problem}")
        return None
    choices = [str(args.optim), str(args.lr_scheduler_type), describe_data(trainer.train_dataset)]
    given = {name: value for name, value in vars(args).items() if not name.startswith(("_", "local_rank"))}
    mark = identify(
        args.output_dir, trainer.model, trainer.train_dataset, [numbers(given), choices], args.world_size
    )
    found = whole_checkpoints(args.output_dir)
    loadable = [it for it in found if not trainer.is_deepspeed_enabled or it.mark.size == mark.size]
    if any(is_of(it, mark) for it in found) and not any(is_of(it, mark) for it in loadable):
        say("starting over, since DeepSpeed cannot load a checkpoint that another number of ranks saved")
    return mark, loadable


def script_handles_sigterm() -> bool:
    handler = signal.getsignal(signal.SIGTERM)
    # That of `enable_jit_checkpoint` would have each rank save at a step of its own.
    is_jit = getattr(handler, "__module__", None) == "transformers.trainer_jit_checkpoint"
    before_jit = getattr(getattr(handler, "__self__", None), "_original_sigterm_handler", None)
    return (before_jit if is_jit else handler) not in (signal.SIG_DFL, None)


@functools.lru_cache
def let_pytorch_load_to_cpu_0() -> None:
    """Transformers 4 loads the optimizer of several ranks to that device, which PyTorch does not know."""
    sys.modules["torch"].serialization.register_package(
        13, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None
    )


def has_ended(trainer: Any) -> bool:
    stoppers = [
        it for it in trainer.callback_handler.callbacks if hasattr(it, "early_stopping_patience_counter")
    ]
    is_spent = any(it.early_stopping_patience_counter >= it.early_stopping_patience for it in stoppers)
    return (
        bool(trainer.control.should_training_stop and is_spent)
        or trainer.state.global_step >= trainer.state.max_steps
    )


class Watcher:
    """Stands in for some of one trainer's methods, for one call of `train`."""

    def __init__(self, trainer: Any, training: Training, module: ModuleType, patches: ExitStack) -> None:
        self.trainer, self.training, self.patches = trainer, training, patches
        self.save_checkpoint, self.end_step = trainer._save_checkpoint, trainer._maybe_log_save_evaluate
        has_method = hasattr(trainer, "_rotate_checkpoints")
        self.rotation = (trainer, "_rotate_checkpoints") if has_method else (module, "rotate_checkpoints")
        self.last_step, self.is_stopping, self.patience = 0, False, SAVE_PATIENCE
        # Of the starts before this one, and of this one's steps since Transformers last logged.
        self.earlier_loss_sum, self.unlogged_loss = 0.0, 0.0
        patches.enter_context(replaced(trainer, "_save_checkpoint", self.save))
        patches.enter_context(replaced(trainer, "_maybe_log_save_evaluate", self.end_step_or_stop))
        patches.callback(training.withdraw)

    @guarded
    def prepare_to_resume(self, checkpoint: Checkpoint) -> None:
        trainer, mark = self.trainer, checkpoint.mark
        self.training.announce_resuming(
            checkpoint, mark.size != self.training.size or trainer.args.ignore_data_skip
        )
        let_pytorch_load_to_cpu_0()
        self.earlier_loss_sum = json.loads(Path(checkpoint.path, MARK_FILE).read_text())["loss_sum"]
        self.patches.enter_context(replaced(trainer, "log", functools.partial(self.log, trainer.log)))
        if mark.is_final:
            # Transformers would take one more step before it looked whether any is left.
            self.patches.enter_context(replaced(trainer, "get_batch_samples", self.end_training))
            self.patches.enter_context(replaced(trainer, "_save_checkpoint", lambda *_, **__: None))
        # Such as the count of evaluations that early stopping has waited.
        states = json.loads(Path(checkpoint.path, "trainer_state.json").read_text())["stateful_callbacks"]
        for callback in trainer.callback_handler.callbacks:
            state = states.get(type(callback).__name__)
            if isinstance(state, dict):
                vars(callback).update(state.get("attributes", {}))

    def log(self, log: Callable[..., None], values: dict[str, Any], *others: Any, **named: Any) -> None:
        # Transformers' final mean leaves out the steps before a resume, so a sweep would favour restarts.
        if "train_loss" in values and "train_runtime" in values:
            loss_sum = self.earlier_loss_sum + self.trainer._total_loss_scalar
            values["train_loss"] = loss_sum / self.trainer.state.global_step
        log(values, *others, **named)

    def end_training(self, *_: Any, **__: Any) -> tuple[list[Any], None]:
        self.trainer.control.should_training_stop = True
        return [], None

    def save(self, *arguments: Any, **keywords: Any) -> None:
        trainer, rotations = self.trainer, []
        step, is_final = trainer.state.global_step, has_ended(trainer)
        mark = self.training.mark._replace(step=step, is_extra=self.is_stopping, is_final=is_final)
        checkpoint = Checkpoint(os.path.join(trainer.args.output_dir, f"checkpoint-{step}"), mark)
        holder, name = self.rotation
        rotate: Callable[..., None] = getattr(holder, name)
        self.mark_as_begun(checkpoint)
        with replaced(holder, name, lambda *a, **k: rotations.append(functools.partial(rotate, *a, **k))):
            self.save_checkpoint(*arguments, **keywords)
        # An extra checkpoint pushes out none of the script's own.
        if self.mark_as_complete(checkpoint) is not False and not self.is_stopping:
            for rotation in rotations:
                rotation()

    @guarded
    def mark_as_begun(self, checkpoint: Checkpoint) -> None:
        file, record = Path(checkpoint.path, MARK_FILE), {"mark": checkpoint.mark._asdict()}
        file.parent.mkdir(parents=True, exist_ok=True)
        if self.trainer.args.should_save:
            write(file, record)
        else:
            # This rank may be the first to make the folder, or so late that it is complete.
            with suppress(FileExistsError), file.open("x") as new:
                json.dump(record, new)

    @guarded
    def mark_as_complete(self, checkpoint: Checkpoint) -> bool:
        """Says whether older ones may go."""
        trainer, training, place = self.trainer, self.training, f"saved/{checkpoint.mark.step}"
        if not trainer.args.should_save:
            training.arrive(place)
            training.note_the_checkpoint(checkpoint)
            return False
        is_sure = training.meet(place, self.patience) or not self.patience
        loss_sum = self.earlier_loss_sum + trainer._total_loss_scalar + float(self.unlogged_loss)
        write(Path(checkpoint.path, MARK_FILE), {"mark": checkpoint.mark._asdict(), "loss_sum": loss_sum})
        training.note_the_checkpoint(checkpoint)
        if not is_sure:
            self.patience = 0.0
            return False
        best = os.path.abspath(trainer.state.best_model_checkpoint or "")
        for extra in training.extras_replaced_by(checkpoint):
            if os.path.abspath(extra) != best:
                shutil.rmtree(extra, ignore_errors=True)
        return True

    def end_step_or_stop(self, loss: Any, norm: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
        """Transformers calls this after each step, and again after each epoch."""
        self.unlogged_loss = loss
        self.end_step(loss, norm, model, *arguments, **keywords)
        trainer, training = self.trainer, self.training
        step, is_after_step = trainer.state.global_step, self.last_step != trainer.state.global_step
        self.last_step = step
        # A resumed run would skip the evaluation and the save that end the epoch.
        if trainer.control.should_training_stop or (is_after_step and trainer.state.epoch % 1 == 0):
            return
        if not training.agree_on_a_stop(step, script_handles_sigterm()):
            return
        if not training.has_saved(step):
            self.save_extra(model)
        training.say(f"saved {training.saved and training.saved.path} for the stop")
        sys.stdout.flush()
        sys.stderr.flush()
        # As SIGTERM would have, this runs no more of the script, which may go on to publish its model.
        os._exit(128 + signal.SIGTERM)

    def save_extra(self, model: Any) -> None:
        trainer, handler = self.trainer, self.trainer.callback_handler
        self.is_stopping, trainer.args.push_to_hub = True, False
        trainer._save_checkpoint(model, None)
        # The script's own callbacks may add to the checkpoint. Those of trackers would upload it.
        handler.callbacks = [
            it for it in handler.callbacks if not type(it).__module__.startswith("transformers.")
        ]
        handler.on_save(trainer.args, trainer.state, trainer.control)
