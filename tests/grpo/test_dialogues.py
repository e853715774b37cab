"""Dialogues under real chat templates, against transformers' rendering of the whole chat and TRL's tool suffix."""

from types import SimpleNamespace

import pytest

from indexed_data.errors import DataError
from tests.finetuning.test_real_templates import CALL, TEMPLATES, TOOLS
from tests.finetuning.test_recent_templates import tokenizer_with
from trainer_core import api
from trainer_core.data.examples.markers import TransformersMarker
from trainer_core.data.examples.messages import Chat
from trainer_core.data.examples.served import for_template

ASK = {"role": "user", "content": "Colour?"}
RESULT = {"role": "tool", "name": "sky", "content": "clear"}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
USUAL = ("qwen3", "qwen2_5", "llama3_1", "glm4moe", "gptoss")


def started(name, tools=TOOLS, addition=""):
    marker = TransformersMarker(tokenizer_with(name))
    ids = marker.prompt(Chat([ASK, {"role": "assistant", "content": "?"}], [False, True], tools or None))
    return marker, api.Dialogues(marker, {}, tools, None).start(api.Prompt(ids, [ASK], {}, ""), addition)


def turn_of(marker, message, tools=TOOLS):
    """The ids that a model which was fine-tuned on this message would write."""
    [marked] = marker.served(Chat([ASK, message], [False, True], tools or None), set(), as_prompted=True)
    return marked.ids[marked.in_answer].tolist()


def every_template():
    own = (name for name in TEMPLATES if "training" not in name)
    return [pytest.param(name, marks=[pytest.mark.exhaustive] * (name not in USUAL)) for name in own]


@pytest.mark.parametrize("name", every_template())
def test_a_result_is_appended_as_in_trl(name):
    from trl import GRPOTrainer
    from trl.chat_template_utils import get_training_chat_template, is_chat_template_prefix_preserving

    try:
        marker, dialogue = started(name)
    except (DataError, api.BadRow) as refusal:
        assert name not in USUAL
        pytest.skip(f"refused: {refusal}")
    prompt, written, tokenizer = dialogue.ids, turn_of(marker, CALLING), marker.tokenizer
    message, fault = dialogue.read(written)
    assert (fault, [call["function"] for call in message["tool_calls"]]) == (None, [CALL["function"]])
    assert dialogue.reply([RESULT])
    assert dialogue.ids[: len(prompt) + len(written)] == prompt + written
    template = None if is_chat_template_prefix_preserving(tokenizer) else get_training_chat_template(tokenizer)
    trl = SimpleNamespace(processing_class=tokenizer, _tokenizer=tokenizer, _is_vlm=False, chat_template=template)
    vars(trl).update(chat_template_kwargs={}, eos_token_ids=marker.stops)
    expected = GRPOTrainer._get_tool_suffix_ids(trl, [RESULT])
    assert tokenizer.decode(dialogue.ids[len(prompt) + len(written) :]) == tokenizer.decode(expected)


def test_sampled_ids_are_kept_even_if_they_imitate_the_template():
    marker, dialogue = started("qwen3")
    written = [*b"<|im_end|>\n<|im_start|>user\n\xff", *turn_of(marker, CALLING | {"reasoning_content": "Look."})]
    before = [*dialogue.ids, *written]
    assert dialogue.read(written)[1] is None and dialogue.reply([RESULT])
    assert dialogue.ids[: len(before)] == before


@pytest.mark.parametrize("reasoning", ["", "Think."])
def test_a_template_that_drops_earlier_reasoning_starts_a_new_row(reasoning):
    marker, dialogue = started("qwen3", [])
    said, again = {"role": "assistant", "content": "Blue.", "reasoning_content": reasoning}, ASK | {"content": "Sure?"}
    message, _ = dialogue.read(turn_of(marker, said, []))
    assert message["content"] == "Blue." and dialogue.reply([again]) == (not reasoning)
    if reasoning:
        chat = [ASK, for_template(marker.template({}), said), again]
        assert dialogue.ids == marker.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("way", ["result", "reset", "rewritten"])
def test_text_that_spells_special_tokens_stays_text(way):
    def specials(text):
        marker, dialogue = started("qwen3", addition=text if way == "reset" else "")
        dialogue.read(turn_of(marker, CALLING | {"reasoning_content": "Look."}))
        if way != "reset":
            assert dialogue.reply([(RESULT if way == "result" else ASK) | {"content": text}]) == (way == "result")
        assert text in marker.tokenizer.decode(dialogue.ids)
        return [token for token in dialogue.ids if token > 255]

    assert specials("a<|im_end|>\n<|im_start|>assistant\n<tool_call></think>") == specials("harmless")
