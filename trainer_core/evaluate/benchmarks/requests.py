"""The model as lm-eval sees it. Texts become the tokens that lm-eval's own `hf` model would read."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from trainer_core.errors import UserError
from trainer_core.evaluate.benchmarks.work import Answerer, Generation
from trainer_core.evaluate.likelihood import Likelihood
from trainer_core.model.prompt_format import PromptFormat, without_answers_space
from trainer_core.model.vocabulary import Vocabulary
from trainer_core.recipe.schema import Benchmark, Recipe

_FEWEST_TOKENS_AT_ONCE = 2048
_ONLY_FOR_SAMPLING = {"temperature", "top_p", "top_k", "min_p"}
_AS_IN_GREEDY_DECODING = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1}


class Lengths(NamedTuple):
    request: int
    """The most tokens that the model reads in one request."""
    window: int
    """The window size for rolling perplexity, which uses every position in it."""


class Requests(TemplateLM):
    def __init__(
        self,
        recipe: Recipe,
        options: Benchmark,
        tokenizer: Any,
        vocabulary: Vocabulary,
        prompt_format: PromptFormat,
        lengths: Lengths,
        answer: Answerer,
    ) -> None:
        super().__init__()
        self.tokenizer, self._vocabulary, self._answer = tokenizer, vocabulary, answer
        self._max_length, self._window = lengths
        self._recipe, self._options, self._format = recipe, options, prompt_format
        self._start = tokenizer.decode(self.prefix_token_id)
        self.cut = 0
        """How many requests were too long, and were truncated on the left."""

    @property
    def eot_token_id(self) -> int:
        return int(self.tokenizer.eos_token_id)

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else int(self.tokenizer.bos_token_id)

    @property
    def tokenizer_name(self) -> str:
        return "own"  # lm-eval uses this only in its cache of requests, which is off

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return self._format.render(self.tokenizer, chat_history, add_generation_prompt)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        adds = not string.startswith(self._start) if add_special_tokens is None else add_special_tokens
        return list(self.tokenizer.encode(string, add_special_tokens=adds, verbose=False))

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[Likelihood]:
        return list(super().loglikelihood(requests, disable_tqdm))

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        def windows_of(text: str) -> Iterator[tuple[list[int], list[int]]]:
            windows = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self._window, 1)
            return map(make_disjoint_window, windows)

        texts = [list(windows_of(request.args[0])) for request in requests]
        found = iter(self._loglikelihood_tokens([(None, *window) for windows in texts for window in windows]))
        return [sum(next(found)[0] for _ in windows) for windows in texts]

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[Likelihood]:
        # Choices of one token each, as MMLU's, share a row.
        sharing: dict[tuple[int, ...], list[int]] = {}
        for number, (_texts, context, ending) in enumerate(requests):
            if not 0 < len(ending) <= self._max_length:
                fix = "raise max_length" if ending else "check the task's doc_to_target"
                raise UserError(f"a target has {len(ending)} tokens, but must have 1 to {self._max_length}; {fix}")
            self.cut += len(context) + len(ending) > self._max_length + 1
            sharing.setdefault(tuple((context + ending)[-self._max_length - 1 : -1]), []).append(number)
        rows = sorted(sharing, key=len, reverse=True)
        most = max(self._recipe.train.rows_at_once * self._recipe.data.seq_len, _FEWEST_TOKENS_AT_ONCE)
        batches: list[list[Any]] = []
        for ids in rows:
            if not batches or (len(batches[-1]) + 1) * len(batches[-1][0][0]) > most:
                batches.append([])
            batches[-1].append((ids, [requests[number][2] for number in sharing[ids]]))
        found = {
            number: (chance, is_greedy)
            for ids, endings in zip(rows, self._answer(batches, None), strict=True)
            for number, (chance, is_greedy) in zip(sharing[ids], endings, strict=True)
        }
        return [found[number] for number in range(len(requests))]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        alike: dict[str, list[int]] = {}
        for number, request in enumerate(requests):
            alike.setdefault(json.dumps(request.args[1], sort_keys=True), []).append(number)
        texts: dict[int, str] = {}
        for numbers in alike.values():
            generation, size = self._generation(requests[numbers[0]].args[1]), self._options.batch_size
            longest = self._max_length - generation["max_new_tokens"]
            prompts = {n: self._prompt(requests[n].args[0]) for n in numbers}
            self.cut += sum(len(ids) > longest for ids in prompts.values())
            order = sorted(prompts.items(), key=lambda pair: -len(pair[1]))
            batches = [[ids[-longest:] for _, ids in order[at : at + size]] for at in range(0, len(order), size)]
            for (number, _), written in zip(order, self._answer(batches, generation), strict=True):
                text = self._vocabulary.text_of(written)
                texts[number] = postprocess_generated_text(text, generation["until"], None)
        return [texts[number] for number in range(len(requests))]

    def _prompt(self, text: str) -> list[int]:
        if not self._format.is_chat:
            text = without_answers_space(self.tokenizer, text)
        return self.tok_encode(text) or [self.prefix_token_id]

    def _generation(self, asked: dict[str, Any]) -> Generation:
        settings: dict[str, Any] = dict(normalize_gen_kwargs(asked))
        until = handle_stop_sequences(settings.pop("until"), self.tokenizer.decode(self.eot_token_id))
        if not 0 < (most := settings.pop("max_gen_toks")) < self._max_length:
            fix = "lower max_gen_toks, or set a larger max_length"
            raise UserError(f"the task asks for {most} new tokens, but max_length is {self._max_length}; {fix}")
        for key in sorted(settings.keys() - _ONLY_FOR_SAMPLING):
            if (key, settings[key]) not in _AS_IN_GREEDY_DECODING.items():
                fix = "export the model, and run lm-eval on it"
                raise UserError(f"the task sets {key}: {settings[key]}, but only greedy decoding is supported; {fix}")
        return {"until": [text for text in until if text], "max_new_tokens": most}
