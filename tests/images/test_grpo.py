"""GRPO on prompts with images."""

import json

import pytest
import torch

from tests.grpo.support import REWARDS, assert_same_run
from tests.harness.layouts import layout_keys
from tests.images.support import Seeing, asked
from trainer_core import UserError

LOGGING = """
import json
def logged(prompts, completion_ids, number, images, **_):
    with open({file!r}, "a") as file:
        file.writelines(json.dumps(one) + "\\n" for one in zip(number, completion_ids, prompts, images))
    return [sum(ids) / len(ids) / 256 for ids in completion_ids]
"""


def grpo(folder, family):
    (folder / "logged.py").write_text(LOGGING.format(file=str(folder / "seen.jsonl")))
    options = {"rewards": [f"{folder}/logged.py:logged"], "group": 3, "max_new_tokens": 5, "answers_at_once": 6}
    keys = {"train": {"steps": 2, "global_batch": 6, "micro_batch": 4}, "eval": {"max_samples": 2}}
    job = Seeing(folder, family, "grpo", tasks={"grpo": options}, model={"vision": {"train": True}}, **keys)
    model = job.model()
    model.generation_config.eos_token_id = [job.processor.tokenizer.eos_token_id, *range(40, 100)]
    model.save_pretrained(job.start)  # so that the answers differ in length, and later prompts join a batch
    return job


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("Qwen3-VL", "deepspeed3"),
        *(
            pytest.param(*pair, marks=pytest.mark.exhaustive)
            for pair in [("SmolVLM", "fsdp"), ("Gemma 3", "bmtrain3"), ("Gemma 4", "fsdp"), ("Qwen3.5", "deepspeed3")]
        ),
    ],
)
def test_the_gradient_is_a_plain_loops_and_ranks_that_generate_in_step_agree(tmp_path, family, layout):
    job = grpo(tmp_path, family)
    found, model = job.fit(), job.model()
    first = [json.loads(line) for line in (tmp_path / "seen.jsonl").read_text().splitlines()][:18]
    assert len({len(ids) for _, ids, *_ in first}) > 2 and {len(images) for *_, images in first} >= {0, 1}
    assert all(prompt[0]["content"].count("<image>") == len(images) for _, _, prompt, images in first)
    total, entropy, image_token = 0, 0, job.processor.tokenizer.image_token_id
    for group in (first[at : at + 3] for at in range(0, 18, 3)):
        rewards = torch.tensor([sum(ids) / len(ids) / 256 for _, ids, *_ in group])
        for (number, ids, *_), advantage in zip(
            group, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True
        ):
            inputs = job.inputs(asked(number), add_generation_prompt=True)
            for name in {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"} & inputs.keys():
                more = ids if name == "input_ids" else [int(name == "attention_mask")] * len(ids)
                inputs[name] = torch.cat([inputs[name], torch.tensor([more])], 1)
            logits = model(**inputs).logits[0, -len(ids) - 1 : -1].index_fill(1, torch.tensor([image_token]), -1e9)
            total -= advantage * logits.log_softmax(-1)[range(len(ids)), ids].sum()
            entropy += torch.distributions.Categorical(logits=logits).entropy().sum().item()
    tokens = sum(len(ids) for _, ids, *_ in first)
    (total / tokens).backward()
    assert found[0]["grad_norm"] == pytest.approx(
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item(), rel=1e-4
    )
    assert found[0]["entropy"] == pytest.approx(entropy / tokens, abs=1e-5), "sampling must see the same logits"
    keys = {"run_dir": str(tmp_path / "sharded"), "tasks": {"grpo": {"gather": False}}, **layout_keys(layout)}
    assert_same_run(job.fit(2, **keys), found)


def test_episodes_refuse_images(tmp_path):
    (tmp_path / "tools.py").write_text('def now() -> str:\n    """The time."""\n    return "noon"\n')
    options = {"rewards": [f"{REWARDS}:vowels"], "tools": [f"{tmp_path}/tools.py:now"], "max_new_tokens": 5}
    with pytest.raises(UserError, match="episodes with tools or an environment have only text"):
        Seeing(tmp_path, "Qwen3-VL", "grpo", tasks={"grpo": options}, data={"seq_len": 1024}).fit()
