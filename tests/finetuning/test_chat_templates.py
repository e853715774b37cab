"""Masks on real chat templates, which come with TRL. Each family's turns are written out here by its own rules."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from indexed_data.errors import DataError
from indexed_data.readers.records import BadRow
from tests.harness.runs import hub_model
from trainer_core.data.examples.fields import Fields
from trainer_core.data.examples.markers import TransformersMarker
from trainer_core.data.examples.settings import Settings

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOL = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say: 1 thé 中"},
    {"role": "assistant", "content": "1 thé 中"},
    {"role": "user", "content": "Again"},
    {"role": "assistant", "content": "Not this", "weight": 0},
    {"role": "user", "content": "assistant"},
    {"role": "assistant", "content": "Done."},
]
CALLING = [
    {"role": "user", "content": "Add"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "abcdefghi", "content": "2"},
    {"role": "assistant", "content": "Two."},
    {"role": "user", "content": "Thanks"},
    {"role": "assistant", "content": "Done."},
]
LLAMA = ("<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>")
QWEN = (None, "<|im_end|>", "<tool_call>", "</tool_call>", "<think>", "</think>")
MISTRAL = ("<s>", "</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]")
QWEN_CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
NO_THOUGHT = "<think>\n\n</think>\n\n"
# Special tokens; what ends a turn; what opens a turn, and the last one; and a call.
FAMILIES = {
    "llama3": (LLAMA, "<|eot_id|>", "", "", None),
    "llama3_1": (LLAMA, "<|eot_id|>", "", "", '{"name": "add", "parameters": {"a": 1}}'),
    "llama3_2": (LLAMA, "<|eot_id|>", "", "", '{"name": "add", "parameters": {"a": 1}}'),
    "llama3_1_training": (LLAMA, "<|eot_id|>", "", "", '{"name": "add", "parameters": {"a": 1}}'),
    "qwen2_5": (QWEN, "<|im_end|>", "", "", QWEN_CALL),
    "qwen2_5_training": (QWEN, "<|im_end|>", "", "", QWEN_CALL),
    "qwen3": (QWEN, "<|im_end|>", "", NO_THOUGHT, QWEN_CALL),
    "mistral": (MISTRAL[:2], "</s>", " ", " ", None),
    "mistral_medium_3_5": (MISTRAL, "</s>", "", "", '[TOOL_CALLS]add[ARGS]{"a": 1}'),
    "gemma3": (("<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>"), "<end_of_turn>", "", "", None),
    "phi3_5": (("<s>", "<|endoftext|>", "<|user|>", "<|assistant|>", "<|end|>"), "<|end|>", "", "", None),
}


@pytest.fixture(scope="module")
def smol():
    return AutoTokenizer.from_pretrained(hub_model(SMOL, ("*.json",)))


@pytest.fixture
def styled(tmp_path):
    def make(template, special):
        from indexed_data.tokenizer import load_tokenizer

        load_tokenizer("bytes").save(tmp_path)
        tokenizer = AutoTokenizer.from_pretrained(tmp_path, split_special_tokens=False)
        tokenizer.add_tokens(list(filter(None, special)), special_tokens=True)
        tokenizer.bos_token, tokenizer.eos_token, tokenizer.chat_template = *special[:2], template
        return tokenizer

    return make


def real_template(name):
    found = find_spec("trl")
    if found is None or not (path := Path(found.origin).parent / "chat_templates" / f"{name}.jinja").is_file():
        pytest.skip(f"needs the template {name} from the trl package")
    return path.read_text()


def example_in(row):
    unset = dict.fromkeys(("max_prompt_len", "max_answer_len", "prompt_template"))
    return Fields(row, Settings(seq_len=8, too_long="drop", fields={}, **unset), True, set()).example()


def assert_masks(tokenizer, messages, tools, turns):
    """The ids are the template's, and the tokens that carry loss are exactly those of `turns`, in their places."""
    marked = TransformersMarker(tokenizer).chat(example_in({"messages": messages, "tools": tools}))
    text = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, date_string="01 Jan 2025")
    text = text.replace("01 Jan 2025", "26 Jul 2024") if "26 Jul 2024" in tokenizer.decode(marked.ids) else text
    pieces = re.fullmatch("(.*)" + "(.*)".join(f"({re.escape(turn)})" for turn in turns) + "(.*)", text, re.S).groups()
    expected = [
        (token, number % 2 == 1)
        for number, piece in enumerate(pieces)
        for token in tokenizer(piece, add_special_tokens=False).input_ids
    ]
    assert list(zip(marked.ids.tolist(), marked.in_answer.tolist(), strict=True)) == expected


def test_smollm2(smol):
    for messages in (TALK, TALK[1:]):
        assert_masks(smol, messages, None, ["1 thé 中<|im_end|>", "Done.<|im_end|>"])
    with pytest.raises(BadRow, match=r"cannot write tools.*model\.chat_template"):
        assert_masks(smol, CALLING, [TOOL], [])


@pytest.mark.parametrize("family", FAMILIES)
def test_families(styled, family):
    special, end, opening, last_opening, call = FAMILIES[family]
    tokenizer, last = styled(real_template(family), special), f"{last_opening}Done.{end}"
    assert_masks(tokenizer, TALK, None, [f"{opening}1 thé 中{end}", last])
    if call is None:
        with pytest.raises(BadRow, match="cannot write tools"):
            assert_masks(tokenizer, CALLING, [TOOL], [])
    else:
        assert_masks(tokenizer, CALLING, [TOOL], [call + end, f"Two.{end}", last])


def test_a_template_without_a_generation_prompt_keeps_its_header_out_of_the_loss(styled):
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
    assert_masks(styled(template, MISTRAL), TALK[3:], None, ["Done.</s>"])


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("{{ m.role }}: {{ m.content }}\n", "no end token"),
        ("{{ m.content | upper }}</s>", "does not write each message once"),
        ("{% if loop.last %}{{ m.content }}</s>{% endif %}", "does not write each message once"),
        ("{{ m.content + 1 }}", "refuses this chat"),
    ],
)
def test_templates_that_cannot_be_masked_are_refused(styled, body, reason):
    with pytest.raises(DataError, match=reason):
        assert_masks(styled("{% for m in messages %}" + body + "{% endfor %}", MISTRAL), TALK, None, [])


def test_what_a_template_would_leave_out_is_refused(styled):
    template = "{% for m in messages if m.role != 'system' %}{{ m.content }}</s>{% endfor %}"
    with pytest.raises(BadRow, match="cannot write system messages"):
        assert_masks(styled(template, MISTRAL), TALK, None, [])
    beside = [CALLING[0], CALLING[1] | {"content": "Let me see."}]
    with pytest.raises(BadRow, match="text beside a tool call"):
        assert_masks(styled(real_template("llama3_1"), LLAMA), beside, [TOOL], [])


def test_there_is_one_start_token_however_it_comes(styled):
    tokenizer = styled(real_template("llama3"), LLAMA)
    tokenizer.add_bos_token = True
    marker, start = TransformersMarker(tokenizer), tokenizer.bos_token_id
    assert tokenizer("a").input_ids[0] == start
    rows = [{"prompt": prompt, "response": "b"} for prompt in ("a", LLAMA[0] + "a")]
    for row in rows:
        marked = marker.completion(example_in(row))
        assert marked.ids.tolist() == [start, 97, 98, tokenizer.eos_token_id]
        assert marked.in_answer.tolist() == [False, False, True, True]
    assert marker.chat(example_in({"messages": TALK})).ids.tolist().count(start) == 1


def test_a_token_that_spans_prompt_and_response_is_the_responses(smol):
    marked = TransformersMarker(smol).completion(example_in({"prompt": "A: ", "response": "yes"}))
    assert marked.ids.tolist() == [*smol("A: yes").input_ids, smol.eos_token_id]
    assert smol.decode(marked.ids[marked.in_answer]) == " yes<|im_end|>"


def test_todays_date_stays_out_of_the_tokens(styled):
    tokenizer = styled(real_template("llama3_2"), LLAMA)
    marked = TransformersMarker(tokenizer).chat(example_in({"messages": TALK}))
    assert "Today Date: 01 Jan 2025" in tokenizer.decode(marked.ids)
