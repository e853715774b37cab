"""The lines that end a finished run: the validation scores before and after training, and the commands to try next."""

import json
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any

from trainer_core.errors import UserError
from trainer_core.model.prompt_format import stored_format
from trainer_core.plugins.observer import Record, Result
from trainer_core.plugins.task import Task
from trainer_core.startup.course import Course, stage_of
from trainer_core.stores import is_url

_NOT_SCORES = ("kind", "step", "split", "data")


@dataclass(frozen=True)
class Ending:
    result: Result
    course: Course
    model: Any
    evaluations: Sequence[Record]
    """The run's validation and benchmark records, including those of earlier launches."""
    is_resumed: bool
    has_own_objects: bool
    """Whether a script passed in objects, without which no command can rebuild the run."""

    def lines(self) -> list[str]:
        scores = list(self._scores())
        commands = list(self._commands())
        width = max(len(command) for command, _ in commands)
        listed = [f"  {command:{width}}  # {purpose}" for command, purpose in commands]
        return [*(["", *scores] if scores else []), "", "Next:", *listed]

    @property
    def _task(self) -> Task:
        return self.course.first.task

    @property
    def _run(self) -> str:
        return _quoted(str(self.result.folder))

    def _scores(self) -> Iterator[str]:
        first, last = self.course.history.first_step, self.result.model_step or self.result.step
        stage = stage_of(self.course.stages, self.result.step)
        if "valid" not in stage.validation.splits:
            yield from self._without_validation()
            return
        before, after = self._record("valid", first), self._record("valid", last)
        if before is None or after is None:
            return
        if stage.period.compared_since > first or before.get("data") != after.get("data"):
            yield "The validation data or loss changed during the run, so the first and last scores cannot be compared."
            return
        names = [name for name in self._task.main_scores or after if name not in _NOT_SCORES]
        rows = [(name, before[name], after[name]) for name in names if name in before and name in after]
        rows += self._benchmark_rows(first, last)
        table = [("Validation", f"before (step {first})", f"after (step {last})")]
        table += [(f"  {name}", _number(old), _number(new)) for name, old, new in rows]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        for name, old, new in table:
            yield f"{name:{widths[0]}}  {old:>{widths[1]}}  {new:>{widths[2]}}"
        if before["loss"] is not None and after["loss"] is not None and after["loss"] >= before["loss"]:
            yield from self._no_better(before, after)

    def _record(self, split: str, step: int) -> Record | None:
        return next((one for one in reversed(self.evaluations) if (one["split"], one["step"]) == (split, step)), None)

    def _benchmark_rows(self, first: int, last: int) -> Iterator[tuple[str, Any, Any]]:
        if self.is_resumed:  # a launch may change a benchmark's options, and the records do not show them
            return
        for before in self.evaluations:
            if before["kind"] == "benchmark" and before["step"] == first:
                after = self._record(before["split"], last) or {}
                for name in after:
                    if name in before and name not in _NOT_SCORES and "/" not in name and "_stderr" not in name:
                        yield f"{before['split'].removeprefix('benchmark/')} {name}", before[name], after[name]

    def _no_better(self, before: Record, after: Record) -> Iterator[str]:
        verdict = "worse" if after["loss"] > before["loss"] else "no better"
        yield f"The model does {verdict} on the validation data than it did before training."
        best = self._record("valid", self.result.best_step or 0)
        if best is not None and best["loss"] is not None and best["loss"] < before["loss"]:
            yield (
                f"It did better at step {best['step']}, so it has probably overfit. Launch again with --fresh, and "
                "with checkpoint.ship=best or a shorter run."
            )
            return
        rate = f"optimizer.lr (it was {self._task.recipe.optimizer.lr:g})"
        change = f"a lower {rate}" if verdict == "worse" else f"a longer run or a higher {rate}"
        yield f"Launch again with --fresh, and with more data or {change}."
        if not self.has_own_objects:
            recipe = _quoted(str(self.result.folder / "recipe.yaml"))
            yield f"To see what the model was trained on, run: trainer batch {recipe} --step {before['step'] + 1}"

    def _without_validation(self) -> Iterator[str]:
        yield "This run had no validation data, so there is no validation loss to show whether the model improved."
        if self.has_own_objects:
            yield "To get one, give the next run validation data."
        else:
            yield (
                f"Score it with `trainer eval {self._run} data.valid=FILE`, "
                'or hold out 10% of the next run\'s data with data.split="90,10".'
            )

    def _commands(self) -> Iterator[tuple[str, str]]:
        result, model = self.result, self.model
        is_local = not is_url(result.folder)
        writes_text = hasattr(model, "can_generate") and model.can_generate() and not model.config.is_encoder_decoder
        can_chat = writes_text and is_local and (result.model / "tokenizer_config.json").is_file()
        if can_chat and not self.has_own_objects:
            trained = stored_format(result.model)
            if trained is None or trained.takes_one_message:
                yield f"trainer chat {self._run}", "try the model"
        yield f"trainer report {self._run}", "plot the run in report.html"
        if self.has_own_objects:
            return
        if self._task.recipe.model.lora is not None and not result.merged:
            output = _free_name(f"{result.folder.name}-merged", "")
            yield f"trainer export {self._run} --merge --output {output}", "merge the adapter into its base model"
        if can_chat and _fits_gguf(result.folder / "model"):
            output = _free_name(result.folder.name, ".gguf")
            yield f"trainer export {self._run} --format gguf --output {output}", "for llama.cpp and Ollama"


def _fits_gguf(folder: Path) -> bool:
    try:
        # A tokenizer without merges never fits, which saves the slow imports.
        if find_spec("gguf") is None or not json.loads((folder / "tokenizer.json").read_bytes())["model"]["merges"]:
            return False
        from trainer_core.export.gguf.export import check_supported

        check_supported(folder)
    except (UserError, OSError, ValueError, KeyError):  # a hint is no reason to fail a finished run
        return False
    return True


def _free_name(stem: str, ending: str) -> str:
    names = (f"{stem}{f'-{number}' if number > 1 else ''}{ending}" for number in count(1))
    return _quoted(next(name for name in names if not Path(name).exists()))


def _quoted(path: str) -> str:
    """Quotes a path for a shell, and so that argparse cannot take it for a flag."""
    return shlex.quote(f"./{path}" if path.startswith("-") else path)


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"
