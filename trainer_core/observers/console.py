"""A progress bar on a terminal, and plain lines elsewhere."""

import logging
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer_core.api import Observer, Record, Result, Run, hookimpl, printable

log = logging.getLogger("envtrainer")  # the rank's file in logs/


class Console(Observer):
    on_by_default = True
    _bar: Any = None
    _started = _first_step = 0.0

    @hookimpl
    def trainer_run_started(self, run: Run) -> None:
        for line in run.summary:
            self._say(line)
        continuing = f", continuing after step {run.start_step}" if run.start_step else ""
        self._say(f"folder   {run.url or run.folder}{continuing}")
        self._started = time.monotonic()
        if sys.stdout.isatty():
            from tqdm import tqdm

            layout = "step {n}/{total} {bar} {desc}  {remaining} left"
            self._bar = tqdm(
                total=run.total_steps, initial=run.start_step, file=sys.stdout, bar_format=layout, dynamic_ncols=True
            )

    @hookimpl
    def trainer_step_finished(self, run: Run, record: Record, logged: bool) -> None:
        step, loss = record["step"], f"loss {_number(record['loss'], 'z.4f')}"
        loss += _rewards(record)
        speed = f"{record['tokens_per_s']:,.0f} tokens/s"
        self._first_step = self._first_step or time.monotonic()
        if self._bar is not None:
            self._bar.set_description_str(f"{loss}  {speed}", refresh=False)
            self._bar.update()
        if not logged:
            return
        head = f"step {step:>{len(str(run.total_steps))}}/{run.total_steps}"
        if record["skipped"]:
            self._say(f"{head}  skipped: {_why_skipped(run, record)}{_rewards(record)}")
            return
        # From the first step's end, which leaves out compiling and an evaluation at the start.
        left = (time.monotonic() - self._first_step) / max(step - run.start_step - 1, 1) * (run.total_steps - step)
        line = f"{head}  {loss}  lr {record['lr']:.2e}  grad norm {_number(record['grad_norm'], '.3f')}  {speed}"
        line += f"  {_clock(left)} left" if step > run.start_step + 1 else ""
        (self._say if self._bar is None else log.info)(line)
        if "epoch_loss" in record:
            self._say(f"epoch {int(record['epoch'] + 1e-12)}: mean training loss {record['epoch_loss']:.4f}")

    @hookimpl
    def trainer_eval_finished(self, record: Record) -> None:
        self._say(eval_line(record))

    @hookimpl
    def trainer_checkpoint_saved(self, path: Path) -> None:
        self._say(f"saved {path}")

    @hookimpl
    def trainer_notice(self, message: str) -> None:
        self._say(f"note: {message}")

    @hookimpl
    def trainer_run_finished(self, run: Run, result: Result) -> None:
        self.close()
        if result.finished and result.step < run.total_steps:
            self._say(
                f"Stopping early: the validation loss stopped improving (eval.patience={run.recipe.eval.patience})."
            )
        if result.finished and result.best_step not in (None, result.step):
            kept = result.folder / "checkpoints" / f"step-{result.best_step:08d}"
            place = (
                f"in {kept}"
                if result.keeps_best
                else "which was not kept; with checkpoint.ship=best it would be the model"
            )
            self._say(f"The lowest validation loss during training was at step {result.best_step}, {place}")
        if result.finished:
            took = _clock(time.monotonic() - self._started)
            self._say(f"Finished in {took}. The model of step {result.model_step} is in {result.model}")
            for line in result.summary:
                self._say(line)
        elif result.signal not in (None, *signal.valid_signals()):
            self._say(f"Saved after step {result.step}, so that a node can join or leave.")
        else:
            self._say(f"Stopped after step {result.step} of {run.total_steps}. Launch the recipe again to continue.")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _say(self, line: str) -> None:
        log.info(line := printable(line))
        with suppress(OSError):  # a closed pipe or terminal is no reason to lose a run
            if self._bar is None:
                print(line, flush=True)
            else:
                self._bar.write(line, file=sys.stdout)


def eval_line(record: Record) -> str:
    names = [name for name in record if name not in ("kind", "step", "split", "data")]
    errors: dict[str, str] = {}
    if record["kind"] == "benchmark":
        errors = {one.replace("_stderr", "", 1): f" ± {record[one]:.4f}" for one in names if "_stderr" in one}
        names = [name for name in names if "_stderr" not in name]
        names = [name for name in names if "/" not in name] or names  # a group's own scores, if it has any
    scores = (f"{name} {_number(record[name], 'z.4f')}{errors.get(name, '')}" for name in names)
    when = "" if record["step"] is None else f" at step {record['step']}"
    return f"{record['split']}{when}: {'  '.join(scores)}"


def _rewards(record: Record) -> str:
    text = ""
    if "reward" in record:
        text += "  reward none" if record["reward"] is None else f"  reward {record['reward']:.4f}"
    if record.get("flat_groups") is not None:
        text += f"  groups with equal rewards {record['flat_groups']:.0%}"
    if record.get("tool_failures") and record.get("tool_calls"):
        text += f"  failed calls {record['tool_failures'] / record['tool_calls']:.0%}"
    if record.get("unfinished"):
        text += f"  unfinished {record['unfinished']:.0%}"
    return text


def _why_skipped(run: Run, record: Record) -> str:
    if run.recipe.train.skips(record["step"]):
        return "it is listed in train.skip_steps"
    if record.get("passed_over"):
        return "the run rolled back after loss spikes, and leaves this batch out"
    if record.get("spike") and record["loss"] is not None:
        return f"a spike, with loss {record['loss']:.4f} and grad norm {_number(record['grad_norm'], '.3f')}"
    if record["loss"] is None:
        return "the loss is not finite, or no token in the batch counts toward it"
    scale = record.get("loss_scale", 1)
    return f"fp16 overflow at loss scale {scale:g}, which is now halved" if scale > 1 else "the gradient is not finite"


def _number(value: float | None, style: str) -> str:
    return "not finite" if value is None else format(value, style)


def _clock(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02d}:{second:02d}" if hours else f"{minute}:{second:02d}"
