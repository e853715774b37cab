"""Refuses the benchmarks that could not be scored, and opens the others. lm-eval is imported only if there are any."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from trainer_core.errors import Problem, UserError, how_to_install
from trainer_core.models.tokenizer import files_of
from trainer_core.plugins.task import Task

if TYPE_CHECKING:
    from trainer_core.startup.benchmarks.suite import OpenBenchmark

_KEY = "eval.benchmarks"


def check_benchmarks(task: Task, model: Any) -> None:
    """The model needs no weights. This also downloads their data."""
    if not task.recipe.eval.benchmarks:
        return
    if find_spec("lm_eval") is None:
        raise UserError(Problem(f"benchmarks need the lm-eval package; {how_to_install('lm-eval')}", _KEY))
    if not (hasattr(model, "can_generate") and model.can_generate()) or model.config.is_encoder_decoder:
        raise UserError(Problem("benchmarks are for transformers' causal language models; remove them", _KEY))
    opened = open_benchmarks(task, served_tokenizer(task))
    names = [one.name for one in opened]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(Problem(f"{twice[0]} is listed twice, and its scores would share a name; keep one", _KEY))
    for one in opened:
        one.try_out()


def open_benchmarks(task: Task, tokenizer: Any) -> list[OpenBenchmark]:
    from trainer_core.startup.benchmarks.suite import OpenBenchmark

    return [OpenBenchmark(options, task, tokenizer) for options in task.recipe.eval.benchmarks]


def served_tokenizer(task: Task) -> Any:
    """As transformers opens it from the export."""
    from transformers import AutoTokenizer

    folder = None if task.tokenizer is None else files_of(task.tokenizer)
    if folder is None or not (folder / "tokenizer_config.json").is_file():
        raise UserError(Problem("benchmarks need a tokenizer in transformers' format; name one", "model.tokenizer"))
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if tokenizer.eos_token_id is None:
        raise UserError(Problem("benchmarks need a tokenizer with an end token; name one", "model.tokenizer"))
    return tokenizer
