"""The plugin API: everything that a backend, task, callback or observer needs. The built-in ones use it too.

Importing it does not import torch. See docs/guides/plugins.md.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from indexed_data.readers.records import BadRow
from indexed_data.streams import printable
from trainer_core.errors import Problem, RunError, UserError, how_to_install
from trainer_core.evaluate.grading import answer_part, boxed, is_exact_match
from trainer_core.files import write_whole
from trainer_core.model.companions import Companion, Pretrained, Reference, Teacher
from trainer_core.model.labels import NO_LABEL, Batch
from trainer_core.parallel.mesh import Mesh
from trainer_core.parallel.traffic import Traffic
from trainer_core.plugins import removed
from trainer_core.plugins.backend import (
    Backend,
    Engine,
    Layout,
    Memory,
    ModelSize,
    ParameterGroup,
    Spec,
    StepSize,
    Update,
)
from trainer_core.plugins.callback import Callback, Step, Trainer
from trainer_core.plugins.datasets import Datasets, DataSource, Earlier, Sampler, Segment
from trainer_core.plugins.hooks import API_VERSION, hookimpl
from trainer_core.plugins.observer import Observer, Record, Result, Run
from trainer_core.plugins.rollout import Rollout, Sample, Sampling, Turn
from trainer_core.plugins.task import BatchSize, Output, Question, Task
from trainer_core.recipe.functions import FunctionName, file_and_name, names_a_function
from trainer_core.recipe.options import Options
from trainer_core.recipe.secrets import text_without_secrets
from trainer_core.recipe.values import Duration, Positive, expand_path, seconds_in
from trainer_core.run.rank_log import warn
from trainer_core.seeds import derive_seed

if TYPE_CHECKING:
    from trainer_core.data.corpora.task import CorpusTask
    from trainer_core.data.detection import holds_examples
    from trainer_core.data.examples.dialogue import Dialogue, Dialogues
    from trainer_core.data.examples.fields import Fields
    from trainer_core.data.examples.fitting import Fitted, Fitter
    from trainer_core.data.examples.framed import Framed
    from trainer_core.data.examples.pairs import PairTask, pair_reader, preference_loss
    from trainer_core.data.examples.prompts import Prompt, PromptTask, expected_answer
    from trainer_core.data.examples.rated import RatedTask
    from trainer_core.data.examples.row_format import Example, Parsed, RowFormat
    from trainer_core.data.examples.singles import ExampleTask
    from trainer_core.data.examples.task import RowFormatTask
    from trainer_core.data.examples.tokens import Tokens
    from trainer_core.evaluate.scorer import Scorer, Scores
    from trainer_core.launch.function_process import CallFailed, CallTimedOut, FunctionProcess, ProcessLost, function_in
    from trainer_core.model.context_parallel import cut_rows, why_rows_stay_whole
    from trainer_core.model.exported import load_exported
    from trainer_core.model.frozen import companion, companions_of, language_companions, reference_of
    from trainer_core.model.images import Image, images_of, prompt_text, shown_images
    from trainer_core.model.losses.distillation import distillation_loss
    from trainer_core.model.losses.next_token import (
        hidden_states,
        next_token_loss,
        row_losses,
        token_losses,
        with_places,
    )
    from trainer_core.model.weights.meta import Caller, materialize
    from trainer_core.model.weights.shards import Shard, load_shards, shard_state
    from trainer_core.model.weights.slices import Box, Flat, Slice
    from trainer_core.model.weights.source import Source
    from trainer_core.optim.clipping import clip_gradients
    from trainer_core.optim.combined import spread_owners
    from trainer_core.parallel.world import World
    from trainer_core.plugins.ordered_sum import OrderedSum
    from trainer_core.plugins.tensors import Statistics, Tensors
    from trainer_core.run.checkpoints.plugin_state import SavedSlices

__all__ = [
    "API_VERSION", "NO_LABEL", "Backend", "BadRow", "Batch", "BatchSize", "Box", "CallFailed", "CallTimedOut",
    "Callback", "Caller", "Companion", "CorpusTask", "DataSource", "Datasets", "Dialogue", "Dialogues", "Duration",
    "Earlier", "Engine", "Example", "ExampleTask", "Fields", "Fitted", "Fitter", "Flat", "Framed", "FunctionName",
    "FunctionProcess", "Image", "Layout", "Memory", "Mesh", "ModelSize", "Observer", "Options", "OrderedSum", "Output",
    "PairTask", "ParameterGroup", "Parsed", "Positive", "Pretrained", "Problem", "ProcessLost", "Prompt", "PromptTask",
    "Question", "RatedTask", "Record", "Reference", "Result", "Rollout", "RowFormat", "RowFormatTask", "Run",
    "RunError", "Sample", "Sampler", "Sampling", "SavedSlices", "Scorer", "Scores", "Segment", "Shard", "Slice",
    "Source", "Spec", "Statistics", "Step", "StepSize", "Task", "Teacher", "Tensors", "Tokens", "Traffic", "Trainer",
    "Turn", "Update", "UserError", "World", "answer_part", "boxed", "clip_gradients", "companion", "companions_of",
    "cut_rows", "derive_seed", "distillation_loss", "expand_path", "expected_answer", "file_and_name", "function_in",
    "hidden_states", "holds_examples", "hookimpl", "how_to_install", "images_of", "is_exact_match",
    "language_companions", "load_exported", "load_shards", "materialize", "names_a_function", "next_token_loss",
    "pair_reader", "preference_loss", "printable", "prompt_text", "reference_of", "row_losses", "seconds_in",
    "shard_state", "shown_images", "spread_owners", "text_without_secrets", "token_losses", "warn",
    "why_rows_stay_whole", "with_places", "write_whole",
]  # fmt: skip

_ON_FIRST_USE = {
    "model.context_parallel": ("cut_rows", "why_rows_stay_whole"),
    "model.losses.distillation": ("distillation_loss",),
    "model.images": ("Image", "images_of", "prompt_text", "shown_images"),
    "model.exported": ("load_exported",),
    "model.losses.next_token": ("hidden_states", "next_token_loss", "row_losses", "token_losses", "with_places"),
    "model.frozen": ("companion", "companions_of", "language_companions", "reference_of"),
    "model.weights.meta": ("Caller", "materialize"),
    "model.weights.shards": ("Shard", "load_shards", "shard_state"),
    "model.weights.slices": ("Box", "Flat", "Slice"),
    "model.weights.source": ("Source",),
    "optim.combined": ("spread_owners",),
    "optim.clipping": ("clip_gradients",),
    "plugins.ordered_sum": ("OrderedSum",),
    "run.checkpoints.plugin_state": ("SavedSlices",),
    "plugins.tensors": ("Statistics", "Tensors"),
    "launch.function_process": ("CallFailed", "CallTimedOut", "FunctionProcess", "ProcessLost", "function_in"),
    "data.examples.dialogue": ("Dialogue", "Dialogues"),
    "evaluate.scorer": ("Scorer", "Scores"),
    "parallel.world": ("World",),
    "data.corpora.task": ("CorpusTask",),
    "data.examples.fields": ("Fields",),
    "data.examples.fitting": ("Fitted", "Fitter"),
    "data.examples.row_format": ("Example", "Parsed", "RowFormat"),
    "data.examples.task": ("RowFormatTask",),
    "data.examples.tokens": ("Tokens",),
    "data.examples.framed": ("Framed",),
    "data.examples.pairs": ("PairTask", "pair_reader", "preference_loss"),
    "data.examples.prompts": ("Prompt", "PromptTask", "expected_answer"),
    "data.examples.rated": ("RatedTask",),
    "data.examples.singles": ("ExampleTask",),
    "data.detection": ("holds_examples",),
}


def __getattr__(name: str) -> Any:
    for module, names in _ON_FIRST_USE.items():
        if name in names:
            return getattr(import_module(f"trainer_core.{module}"), name)
    if name in removed.NAMES:
        raise removed.upgrade_error(f"api.{name}", removed.NAMES[name])
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
