"""A conversation with a trained model, prompted and stopped as it will be when it is served."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from indexed_data.readers.records import BadRow
from indexed_data.streams import tell
from trainer_core.data.examples.chat_template import in_parts
from trainer_core.data.examples.images import RowImages
from trainer_core.data.examples.markers import TransformersMarker, open_marker
from trainer_core.data.examples.messages import Chat, Completion, as_lines
from trainer_core.errors import UserError, refuse
from trainer_core.evaluate.grading import past_reasoning
from trainer_core.generate.decoding import Decoding, decode, positions_of
from trainer_core.jobs.trained import Trained, recipe_of
from trainer_core.model.adapters.adapter_files import ADAPTER_CONFIG, BASE_CONFIG
from trainer_core.model.exported import load_exported
from trainer_core.model.families import decoder_start
from trainer_core.model.images import PromptIds, images_of
from trainer_core.model.location import check_model
from trainer_core.model.mistral_tokenizer import MistralTokenizer, native_file
from trainer_core.model.processor import Processor
from trainer_core.model.processor_files import find_processor
from trainer_core.model.prompt_format import PromptFormat, stored_format
from trainer_core.model.quiet import quiet_transformers
from trainer_core.model.vocabulary import Vocabulary
from trainer_core.recipe.model import Model, Vision
from trainer_core.recipe.values import expand_path
from trainer_core.run.checkpoints.choosing import Which, reading_model
from trainer_core.run.run_folder import MODELS, RunFolder
from trainer_core.startup.devices import gpu_count
from trainer_core.stores import StorePath, store_path


class Prompter:
    """Turns messages into ids, and ids into text, by the tokenizer in a folder."""

    def __init__(
        self,
        folder: Path,
        template: str | None,
        arguments: dict[str, Any],
        system: str | None,
        processor: Processor | None = None,
        is_seq2seq: bool = False,
    ) -> None:
        self._is_seq2seq, self.images = is_seq2seq, RowImages(refusal=None)
        try:
            self._marker = marker = open_marker(folder, processor)
        except (OSError, ValueError) as error:
            raise UserError(f"{folder} has no tokenizer that loads; train with model.tokenizer set ({error})") from None
        self._theirs = marker.tokenizer if isinstance(marker, TransformersMarker) else None
        decoder: Any = MistralTokenizer(native) if (native := native_file(folder)) else self._theirs
        self.text = decoder.decode
        self.template = template or ("chat" if marker.has_chat_template else "{prompt}")
        self._format = PromptFormat(self.template)
        self._arguments, self._first = arguments, [{"role": "system", "content": system}] if system else []
        if processor and not self._format.is_chat:
            raise UserError("--image needs a chat template; add --prompt-template chat")
        if self._format.is_chat and not (marker.has_chat_template or is_seq2seq):
            raise UserError("this model has no chat template; give --prompt-template text such as 'Q: {prompt}\\nA:'")
        if not self._format.takes_one_message:
            fix = "give it as --prompt-template, with {prompt} for the message and fixed text for any other column"
            raise UserError(f"{self.template!r} must have one place for a message; {fix}")
        if system and not self._format.is_chat:
            raise UserError("--system needs a chat template; write that text into --prompt-template")

    def ids(self, turns: list[dict[str, str]]) -> list[int]:
        messages = [*self._first, *turns]
        if self._is_seq2seq:
            text = as_lines(messages) if self._format.is_chat else self._format.around(turns[-1]["content"])
            return list(self._marker.completion(Completion("", text)).ids.tolist())
        if not self._format.is_chat:
            return self._marker.text_prompt(self._format.around(turns[-1]["content"]))
        if self.images.sources:
            return self._with_images(messages)
        try:
            if self._theirs is not None:
                options = {"add_generation_prompt": True, "return_dict": False, **self._arguments}
                messages = list(map(in_parts, messages)) if self._wants_parts() else messages
                return list(self._theirs.apply_chat_template(messages, **options))
            answered = [*messages, {"role": "assistant", "content": "a"}]
            marked = self._marker.chat(Chat(answered, [False] * len(messages) + [True], None))
        except Exception as error:  # a Jinja template can raise any exception
            raise UserError(f"the chat template refuses this chat ({error})") from None
        return list(marked.ids[: marked.prompt_length].tolist())

    def _with_images(self, messages: list[dict[str, str]]) -> list[int]:
        answered = [*messages, {"role": "assistant", "content": "a"}]
        ids = self._marker.prompt(Chat(answered, [False] * len(messages) + [True], None, self._arguments))
        return PromptIds(ids, [one._replace(source=self.images.sources[one.digest]) for one in images_of(ids)])

    def _wants_parts(self) -> bool:
        """Some vision-language templates fail on plain text, or leave it out."""
        with suppress(Exception):
            tokenizer: Any = self._theirs
            return "ZqAsk" not in tokenizer.apply_chat_template([{"role": "user", "content": "ZqAsk"}], tokenize=False)
        return True


class Conversation:
    def __init__(
        self,
        source: Path,
        template: str | None,
        system: str | None,
        trust_remote_code: bool,
        which: Which | None = None,
        images: Sequence[Path] = (),
    ) -> None:
        """Loads `model/` for a finished run, and otherwise the checkpoint that `checkpoint.ship` selects. Each chat's
        first message has the `images`."""
        self.device = torch.device("cuda" if gpu_count() else "cpu")
        halves = self.device.type == "cuda" and torch.cuda.get_device_capability(0)[0] >= 8
        dtype, self._turns = torch.bfloat16 if halves else torch.float32, list[dict[str, str]]()
        self.source, recipe, self.step = _located(store_path(source), which)
        with ExitStack() as held:
            held.enter_context(quiet_transformers())
            if _is_export(self.source):
                folder = self.source.path if self.source.is_local else Path(expand_path(str(self.source)))
                trusted = trust_remote_code or bool(recipe.get("model", {}).get("trust_remote_code"))
                load: Any = partial(_load, folder, dtype, trusted)
            else:
                manifest = held.enter_context(reading_model(self.source, which, lambda text: tell(f"note: {text}")))
                self.step = manifest.progress.step
                self.source, folder, recipe = manifest.folder, manifest.assets, manifest.recipe
                load = lambda: Trained(recipe_of(manifest), manifest, dtype).load()  # noqa: E731
            if not (folder / "generation_config.json").is_file():
                cause = "like a classifier or a reward model, it has no generation_config.json"
                raise UserError(f"{self.source} is not a model that generates text: {cause}")
            if (folder / ADAPTER_CONFIG).is_file():
                _check_base(folder, store_path(source), None if _is_export(self.source) else recipe["model"]["path"])
            arguments: dict[str, Any] = {}
            if (trained := stored_format(folder, recipe)) is not None:
                template, arguments = template or trained.prompt_template, dict(trained.template_args)
            config = _config_in(folder)
            self._processor = processor = _processor(config, folder, recipe) if images else None
            is_seq2seq = bool(config and config.is_encoder_decoder)
            self.prompter = Prompter(folder, template, arguments, system, processor, is_seq2seq)
            with _about_images():
                self._marks = "".join(self.prompter.images.mark(path) for path in images)
            self._vocabulary = Vocabulary(folder, processor.token_id if processor else None)
            stops = transformers.GenerationConfig.from_pretrained(folder).eos_token_id
            self._stops, self._model = stops if isinstance(stops, list) else [stops], load().to(self.device)
        self.stopped = True
        """Whether the last answer came to a stop token."""

    def forget(self) -> None:
        self._turns = []

    def reply(self, message: str, max_new_tokens: int, temperature: float) -> Iterator[str]:
        """Yields the answer in pieces. The turn joins the chat's history only if the answer is read to its end."""
        turns = [*self._turns, {"role": "user", "content": message if self._turns else self._marks + message}]
        with _about_images():
            prompt, positions = self.prompter.ids(turns), positions_of(self._model)
        start = decoder_start(self._model.config)
        if positions and len(prompt) >= positions:
            raise UserError(
                f"the prompt's {len(prompt):,} tokens fill the model's {positions:,} positions; "
                "shorten the message, or type /reset"
            )
        before = len(prompt) if start is None else 1
        decoding = Decoding(
            max_new_tokens=min(max_new_tokens, positions - before) if positions else max_new_tokens,
            processor=self._processor,
            decoder_start=start,
            stops=self._stops,
            temperature=temperature,
            vocabulary=self._vocabulary,
        )
        text, shown = "", 0
        for [[answer]] in decode(lambda fn: fn(self._model), self.device, [(prompt, [None])], decoding):
            self.stopped = answer.stopped
            if not self.stopped:
                text = self.prompter.text(answer.ids)
                whole = max(shown, len(text.rstrip("\ufffd")))  # a character may take several tokens
                yield text[shown:whole]
                shown = whole
        yield text[shown:]
        if self.prompter.template == "chat":
            final = past_reasoning(text)  # servers also drop the reasoning of earlier turns
            kept = text if final is None or final == text else final.lstrip()
            self._turns = [*turns, {"role": "assistant", "content": kept}]


def _config_in(folder: Path) -> Any:
    """Returns the model's config, or None if it needs code of its own or an adapter comes without it."""
    with suppress(OSError, ValueError):
        place = folder / BASE_CONFIG if (folder / BASE_CONFIG).is_file() else folder
        return transformers.AutoConfig.from_pretrained(place, trust_remote_code=False)
    return None


def _processor(config: Any, folder: Path, recipe: dict[str, Any]) -> Processor:
    found = find_processor(config, folder, folder, Vision(**recipe.get("model", {}).get("vision", {})))
    if isinstance(found, str):
        raise UserError(f"{found}; remove --image")
    return found


@contextmanager
def _about_images() -> Iterator[None]:
    try:
        yield
    except BadRow as fault:
        raise UserError(str(fault).partition(". ")[0]) from None


def _is_export(folder: StorePath) -> bool:
    return any((folder / name).is_file() for name in ("config.json", ADAPTER_CONFIG))


def _located(source: StorePath, which: Which | None) -> tuple[StorePath, dict[str, Any], int | None]:
    """Returns the export, run or checkpoint to load, with the run's recipe and the model's step if they are known."""
    if source.path.suffix == ".gguf" or (source / "model.gguf").is_file():
        raise UserError(f"{source} is for llama.cpp and Ollama; name the run folder, or a safetensors export")
    run = RunFolder(source.resolve().parent if _is_export(source) else source)
    state = run.state() if run.checkpoints.exists() else None
    recipe = newest.recipe if state and (newest := run.newest_manifest()) else {}
    step = (state or {}).get("model_step")
    if _is_export(source):
        if which:
            raise UserError(
                f"--{which} chooses among a run's checkpoints, and {source} is a model; name the run folder"
            )
        return source, recipe, step if source.resolve().name in MODELS else None
    if which or not _is_export(model := source / "model") or (state and not state["finished"]):
        return source, recipe, None
    # From a checkpoint the base is verified and stays in four bits, and plugins make their changes.
    needs_run = (model / ADAPTER_CONFIG).is_file() or recipe.get("plugins")
    return source if needs_run and step and run.checkpoint(step).exists() else model, recipe, step


def _check_base(folder: Path, source: StorePath, trained_on: str | None) -> None:
    try:
        base = trained_on or json.loads((folder / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]
        refuse(check_model(Model(path=base)))
    except (ValueError, KeyError):
        raise UserError(f"{folder / ADAPTER_CONFIG} is damaged or names no base model; copy it again") from None
    except UserError as error:
        fix = f"name its new place in `trainer export {source} --merge --base PATH`, and chat with that export"
        run = source.resolve().parent if _is_export(source) else source
        fix = f"chat with {run / 'merged'}, which needs none" if _is_export(run / "merged") else fix
        cause = error.problems[0].message.split("; ")[0]
        raise UserError(f"cannot open the base model of {source}: {cause}. Put it back, or {fix}") from None


def _load(folder: Path, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    try:
        return load_exported(folder, dtype, trust_remote_code)
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        raise UserError(f"cannot load the model in {folder}: {' '.join(str(error).split())[:400]}") from None
