"""Sampling against a loop that has no batch and no cache."""

import copy
import random

import pytest
import torch
from transformers import AutoConfig

from tests.grpo.support import STOPS
from tests.harness.families import FAMILIES, class_for
from trainer_core.evaluate.likelihood import likelihoods
from trainer_core.generate.decoding import Decoding, decode, drawn

PROMPTS = [([5, 6, 7, 8, 9, 10, 11, 12, 13], [1, 2, 3, 4]), ([20], [5, 6, 7]), ([30, 31, 32], [8, 9, 10, 1])]


def alone(model, prompt, seed):
    source, ids, entropy = random.Random(seed), [], 0.0
    while len(ids) < 12 and not set(ids) & set(STOPS):
        chances = (model(torch.tensor([prompt + ids]), use_cache=False).logits[0, -1].double() / 0.8).softmax(-1)
        ids.append(int((chances.cumsum(0) <= source.random()).sum()))
        entropy += torch.distributions.Categorical(chances).entropy().item()
    return ids, pytest.approx(entropy, abs=1e-4)


@pytest.mark.parametrize(
    "family",
    [name if name in ("Llama 3", "Gemma 3") else pytest.param(name, marks=pytest.mark.exhaustive) for name in FAMILIES],
)
@torch.no_grad()
def test_answers_are_those_drawn_alone_with_no_work_to_spare(family):
    torch.manual_seed(0)
    config = FAMILIES[family]
    model, shapes = class_for(config).from_config(AutoConfig.for_model(**copy.deepcopy(config))).eval(), []
    expected = [[alone(model, prompt, seed) for seed in seeds] for prompt, seeds in PROMPTS]
    model.register_forward_hook(lambda _, args, output: shapes.append(tuple(output.logits.shape[:2])))
    decoding = Decoding(stops=STOPS, max_new_tokens=12, temperature=0.8)
    *_, groups = decode(lambda fn: fn(model), model.device, PROMPTS, decoding)
    assert [[(one.ids, one.entropy) for one in group] for group in groups] == expected
    lengths = [len(ids) for group in expected for ids, _ in group]
    assert len(set(lengths)) > 3
    assert shapes == [(3, 1), *((sum(n > done for n in lengths), 1) for done in range(1, max(lengths)))]


@torch.no_grad()
def test_lengths_that_keep_changing_never_reach_cudnn():
    config, allowed = FAMILIES["Llama 3"], []
    model = class_for(config).from_config(AutoConfig.for_model(**copy.deepcopy(config))).eval()
    model.model.register_forward_hook(lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()))
    list(decode(lambda fn: fn(model), model.device, PROMPTS, Decoding(stops=(), max_new_tokens=2)))
    likelihoods(lambda fn: fn(model), [([5, 6, 7], [[8]])], model.device)
    assert len(allowed) >= 3 and not any(allowed) and torch.backends.cuda.cudnn_sdp_enabled()


def test_a_token_with_no_chance_is_never_drawn():
    logits = torch.tensor([[-torch.inf, 0, 0, -torch.inf]] * 3 + [[torch.nan] * 4])
    tokens, entropies = drawn(logits, torch.tensor([0, 0.5, 1 - 2**-53, 0.5], dtype=torch.float64), 1e-30)
    assert tokens[:3].tolist() == [1, 2, 2] and 0 <= tokens[3] < 4
    assert entropies[:3].tolist() == pytest.approx([torch.tensor(2.0).log().item()] * 3)
