"""Refuses the benchmarks that could not be scored, and opens the others. lm-eval is imported only if there are any."""

from __future__ import annotations

from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from trainer_core.errors import Problem, UserError, how_to_install
from trainer_core.model.prompt_format import PromptFormat, stored_format
from trainer_core.model.tokenizer import files_of
from trainer_core.plugins.task import Task
from trainer_core.run.checkpoints.manifest import Manifest

if TYPE_CHECKING:
    from trainer_core.evaluate.benchmarks.suite import OpenBenchmark

_KEY = "eval.benchmarks"


def check_benchmarks(task: Task, model: Any, checkpoint: Manifest | None = None) -> None:
    """Refuses benchmarks that cannot be scored, and downloads the others' data. The model needs no weights."""
    if not task.recipe.eval.benchmarks:
        return
    if find_spec("lm_eval") is None:
        raise UserError(Problem(f"benchmarks need the lm-eval package; {how_to_install('lm-eval')}", _KEY))
    if not (hasattr(model, "can_generate") and model.can_generate()) or model.config.is_encoder_decoder:
        raise UserError(Problem("benchmarks need a causal language model from transformers; remove this key", _KEY))
    opened = open_benchmarks(task, served_tokenizer(task), checkpoint)
    names = [one.name for one in opened]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(Problem(f"{twice[0]} is listed twice, and its scores would share a name; keep one", _KEY))
    for one in opened:
        one.try_out()


def open_benchmarks(task: Task, tokenizer: Any, checkpoint: Manifest | None = None) -> list[OpenBenchmark]:
    from trainer_core.evaluate.benchmarks.suite import OpenBenchmark

    listed = task.recipe.eval.benchmarks
    asks_chats = any(options.apply_chat_template for options in listed)
    prompt_format = _trained_format(task, checkpoint) if asks_chats else PromptFormat()
    return [OpenBenchmark(options, task, tokenizer, prompt_format) for options in listed]


def _trained_format(task: Task, checkpoint: Manifest | None) -> PromptFormat:
    """Prefers the prompt format in the checkpoint, because `trainer eval` may not have the training data."""
    found = task.prompt_format() if checkpoint is None else stored_format(checkpoint.assets, checkpoint.recipe)
    found = found or PromptFormat()
    return replace(found, template_args={**found.template_args, **task.recipe.data.template_args})


def served_tokenizer(task: Task) -> Any:
    """Returns the tokenizer as transformers would load it from the exported model."""
    from transformers import AutoTokenizer

    folder = None if task.tokenizer is None else files_of(task.tokenizer)
    if folder is None or not (folder / "tokenizer_config.json").is_file():
        raise UserError(Problem("benchmarks need a tokenizer in transformers' format; name one", "model.tokenizer"))
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if tokenizer.eos_token_id is None:
        raise UserError(Problem("benchmarks need a tokenizer with an EOS token; name one", "model.tokenizer"))
    return tokenizer
