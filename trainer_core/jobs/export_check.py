"""Loads an export as its users will, and compares it with the trained model. Only one is in memory at a time."""

import gc
import io
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from torch import Tensor

from indexed_data.errors import DataError
from indexed_data.tokenizer.base import PROBE
from trainer_core.data.examples.task import RowFormatTask
from trainer_core.errors import RunError, UserError
from trainer_core.files import counted, size_in_words
from trainer_core.jobs.moved_answers import ANSWER_ROWS, Answers
from trainer_core.jobs.trained import Trained, recipe_of
from trainer_core.model.adapters.adapter_files import ADAPTER_CONFIG
from trainer_core.model.exported import load_exported
from trainer_core.model.generation_config import generation_settings
from trainer_core.model.images import images_of
from trainer_core.model.location import is_mistral_folder, model_folder
from trainer_core.model.mistral_tokenizer import MistralTokenizer, native_file
from trainer_core.model.processor_files import find_processor
from trainer_core.model.prompt_format import PromptFormat, stored_format
from trainer_core.model.quiet import quiet_transformers
from trainer_core.model.vision import image_inputs
from trainer_core.plugins.task import Task
from trainer_core.run.checkpoints.manifest import Manifest

_ROWS, _TOKENS, _PLACES = 3, 256, 64
# Limits on the error of a position's logits, as a share of their spread. They apply to the median, since rounding may
# send a few tokens to other experts.
_LIMITS = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 0.1, "q8_0": 0.2}
# fp32 weights, beside what a loader holds as it converts them.
_BYTES_PER_WEIGHT = 6

Notice = Callable[[str], None]


@dataclass(frozen=True)
class _Expected:
    rows: list[list[int]]
    source: str
    task: Task
    outputs: list[Tensor]
    stops: list[int]
    """The stop tokens, which are empty for a model that does not generate text."""
    is_patched: bool
    answers: Answers | None
    with_images: list[tuple[list[int], Tensor]]
    """The ids of rows that have images, each with its logits."""


def check_export(
    manifest: Manifest,
    path: Path,
    precision: str,
    base: str | None,
    notice: Notice,
    earlier: Sequence[Manifest] = (),
    quantized: Path | None = None,
) -> str | None:
    """Checks a folder or GGUF file. Returns a line on what matches, or None after telling `notice` why it cannot.

    `quantized` is that GGUF file, or one made from it. A second line then says how far its answers moved.
    """
    try:
        with quiet_transformers():
            expected = _expected(manifest, base, path, earlier, quantized is not None)
    except Exception as error:  # a user's task or model may need what only its own script gives it
        is_ours = isinstance(error, UserError | DataError)
        cause = error if is_ours else f"the trained model does not run ({error!r:.300})"
        notice(f"the export was not loaded back: {cause}")
        return None
    gc.collect()
    try:
        with quiet_transformers():
            if path.is_file():
                return _compare_gguf(expected, path, manifest.assets, precision, quantized)
            return _compare_folder(expected, path, manifest.assets, precision)
    except Exception as error:  # a reader fails in its own ways
        fault = str(error) if isinstance(error, _Differs) else f"it cannot be loaded and run ({error!r:.300})"
    if expected.is_patched:
        notice(f"a plugin changes this model, and without that plugin the export differs: {fault}")
        return None
    raise RunError(f"the export is not the trained model: {fault}. Nothing was written; --no-check writes it as it is")


class _Differs(Exception):
    pass


def _expected(
    manifest: Manifest, base: str | None, path: Path, earlier: Sequence[Manifest], with_answers: bool
) -> _Expected:
    is_adapter, context = (path / ADAPTER_CONFIG).is_file(), _context_of(manifest.assets) if path.is_file() else None
    if earlier and (manifest.assets / ADAPTER_CONFIG).is_file():
        raise UserError("no single adapter gives the mean of several, so there is nothing to compare it with")
    if not (manifest.assets / "config.json").is_file():
        raise UserError("it is not a transformers model")
    trained = Trained(recipe_of(manifest, base), manifest)
    if (needed := _BYTES_PER_WEIGHT * trained.blueprint.weights) > (free := _free_memory()):
        raise UserError(f"the check needs {size_in_words(needed)} of memory, and {size_in_words(free)} is free")
    task, start = trained.task, trained.task.recipe.model
    if is_adapter and is_mistral_folder(model_folder(start, str(start.path))):
        raise UserError("peft cannot open a base in Mistral's own layout; --merge gives a model that needs none")
    pictured: list[list[int]] = []
    try:
        datasets = task.datasets()
        found = datasets.valid or (datasets.typical_rows or (lambda: datasets.train(_ROWS, task.recipe.seed)))()
        shown = [task.show(found[number]) for number in range(min(ANSWER_ROWS if with_answers else _ROWS, len(found)))]
        if not all("input_ids" in row for row in shown):
            raise UserError("the task's rows have no input_ids")
        rows, stops = [list(row["input_ids"])[:_TOKENS][:context] for row in shown[:_ROWS]], task.served_stops()
        source = f"{counted(len(rows), 'row')} of the run's data"
        place = counted(len(shown), "held-out row" if datasets.valid else "training row")
        if isinstance(task, RowFormatTask) and task.model_processor and not path.is_file():
            sequences = (one.sequences[0] for one in task.examples())
            pictured = [one.as_list() for one in islice((one for one in sequences if one.images), 1)]
    except (UserError, DataError, OSError):
        if task.tokenizer is None:
            raise UserError("the run's rows cannot be read here") from None
        rows = [task.tokenizer.encode_batch([PROBE])[0].tolist()[: task.recipe.data.seq_len][:context]]
        shown, place = [{"input_ids": rows[0]}], "a sample text"
        ends = [] if task.tokenizer.eos_id is None else [task.tokenizer.eos_id]
        stops = generation_settings(task.recipe.model, task.config, ends)["eos_token_id"]
        source = "a sample text" + ("" if manifest.from_folder else ", since the run's rows cannot be read here")
    model: Any = trained.load(earlier=earlier)
    outputs = _outputs(model, rows)
    writes = hasattr(model, "can_generate") and model.can_generate()
    if not all(output.isfinite().all() for output in outputs):
        raise UserError("the trained model's own logits are not finite")
    answers = Answers(model, shown, context, place) if with_answers else None
    with_images = [(ids, _logits_with_images(model, task.model_processor, ids)) for ids in pictured]
    return _Expected(rows, source, task, outputs, stops if writes else [], trained.is_patched, answers, with_images)


def _context_of(assets: Path) -> int:
    from trainer_core.export.gguf.weights import decoder_in

    return decoder_in(assets).context


def _free_memory() -> int:
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, which psutil does not know
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss)
    return free


@torch.no_grad()
def _outputs(model: Any, rows: Sequence[list[int]]) -> list[Tensor]:
    """A vector for each of a row's last positions: logits, or an encoder-decoder's last hidden values. A reward head
    gives one, of all the row's scores, and an encoder's classifier one of its logits."""
    found = []
    for ids in (torch.tensor([row]) for row in rows):
        if hasattr(model, "score"):
            found.append(model.score(model.base_model(input_ids=ids).last_hidden_state)[0].T)
        elif type(model).__name__.endswith("ForSequenceClassification"):
            # A few logits may have no spread to measure an error by, so 1 and -1 join them.
            found.append(torch.cat([model(input_ids=ids).logits, torch.tensor([[1.0, -1.0]])], 1))
        else:
            more = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
            found.append(model(input_ids=ids, use_cache=False, **more)[0][0, -_PLACES:].clone())
    return found


@torch.no_grad()
def _logits_with_images(model: Any, processor: Any, ids: list[int]) -> Tensor:
    batch = {"input_ids": torch.tensor([ids]), **processor.inputs([(ids, images_of(ids))])}
    inputs = image_inputs(model, batch, keeps_examples_apart=False)
    logits: Tensor = model(input_ids=batch["input_ids"], use_cache=False, logits_to_keep=_PLACES, **inputs).logits[0]
    return logits


def _images_agree(expected: _Expected, model: Any, folder: Path, precision: str) -> list[str]:
    if not expected.with_images:
        return []
    options = expected.task.recipe.model.vision.model_copy(update={"processor": {}})  # the files must have those
    if isinstance(processor := find_processor(model.config, folder, folder, options), str):
        raise _Differs(processor)
    pairs = [(right, _logits_with_images(model, processor, ids)) for ids, right in expected.with_images]
    return [f"{_agree(pairs, precision)} after an image"]


def _logits_agree(expected: _Expected, model: Any, precision: str) -> str:
    return _agree(zip(expected.outputs, _outputs(model, expected.rows), strict=True), precision)


def _agree(pairs: Iterable[tuple[Tensor, Tensor]], precision: str) -> str:
    gaps = []
    for right, found in pairs:
        spread = right.std(-1, correction=0)  # a shift of them all changes no probability
        gaps.append((found - right).std(-1, correction=0) / spread.where(spread > 0, 1))
    gap = torch.cat(gaps).median().item()
    if not math.isfinite(gap):
        hint = ", as fp16 may overflow; try bf16" if precision == "fp16" else ""
        raise _Differs(f"its logits are not finite{hint}")
    if gap > _LIMITS[precision]:
        raise _Differs(
            f"its logits are off by {gap:.2%}, and {precision} rounding explains {_LIMITS[precision]:.2%} at most"
        )
    return f"logits (median error {gap * 100:.2g}%)" if gap > 1e-6 else "logits"


def _stops_agree(expected: _Expected, found: Any) -> list[str]:
    if lost := set(expected.stops) - set(found if isinstance(found, list) else [found]):
        raise _Differs(f"it does not stop at the token {min(lost)}")
    return ["stop tokens"] if expected.stops else []


def _in_words(expected: _Expected, reader: str, parts: list[str]) -> str:
    listed = " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
    return f"Loaded back with {reader}: it matches the trained model's {listed}, on {expected.source}"


def _compare_folder(expected: _Expected, folder: Path, assets: Path, precision: str) -> str:
    parts, is_adapter = [], (folder / ADAPTER_CONFIG).is_file()
    if (tokenizer := expected.task.tokenizer) is not None:
        texts = [tokenizer.decode(row) for row in expected.rows]
        if native := native_file(folder):
            found = [ids.tolist() for ids in MistralTokenizer(native).encode_batch(texts)]
        else:
            theirs = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            found = theirs(texts, add_special_tokens=False)["input_ids"]
        if found != [ids.tolist() for ids in tokenizer.encode_batch(texts)]:
            raise _Differs("its tokenizer gives different ids")
        parts.append("token ids")
    if stored_format(folder) != stored_format(assets):
        raise _Differs("it has a different prompt format")
    model = load_exported(folder, trust_remote_code=expected.task.recipe.model.trust_remote_code)
    if expected.stops:
        settings = transformers.GenerationConfig.from_pretrained(folder) if is_adapter else model.generation_config
        parts += _stops_agree(expected, settings.eos_token_id)
    parts += [_logits_agree(expected, model, precision), *_images_agree(expected, model, folder, precision)]
    return _in_words(expected, "peft" if is_adapter else "transformers", parts)


def _compare_gguf(expected: _Expected, file: Path, assets: Path, precision: str, quantized: Path | None) -> str:
    import gguf

    from trainer_core.export.gguf.vocabulary import Vocabulary

    def field(name: str) -> Any:
        return fields[name].contents() if name in fields else None

    fields = gguf.GGUFReader(quantized or file).fields
    vocabulary = Vocabulary(assets, stored_format(assets, expected.task.recipe.model_dump()) or PromptFormat())
    ids = vocabulary.tokenizer.get_vocab()
    tokens = field("tokenizer.ggml.tokens")
    if wrong := [text for text, number in ids.items() if number < len(tokens) and tokens[number] != text]:
        raise _Differs(f"the token {wrong[0]!r} has a different id")
    if field("tokenizer.chat_template") != vocabulary.template:
        raise _Differs("it has a different chat template")
    stops = _stops_agree(expected, [field(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")])
    model = _load_gguf(file, assets)
    parts = ["vocabulary", *stops, _logits_agree(expected, model, precision)]
    unchecked = "how llama.cpp splits text and reads the architecture's settings, and the Modelfile"
    reader = "gguf and transformers" + ("" if quantized in (None, file) else f", in {precision} before quantising")
    verdict = f"{_in_words(expected, reader, parts)}. Not checked: {unchecked}"
    if quantized is None or expected.answers is None:
        return verdict
    if quantized != file:
        del model
        gc.collect()
        model = _load_gguf(quantized, assets)
    if (moved := expected.answers.moved_in(model)) is None:
        raise _Differs("its logits are not finite")
    return f"{verdict}\n{moved}"


def _load_gguf(file: Path, assets: Path) -> Any:
    from trainer_core.export.gguf.weights import decoder_in

    # transformers does not read all of a file's settings, such as Llama 3's rotary factors.
    config = decoder_in(assets).config
    with redirect_stderr(io.StringIO()):  # its progress bar has no switch
        return transformers.AutoModelForCausalLM.from_pretrained(
            file.parent, gguf_file=file.name, config=config, dtype=torch.float32
        )
