"""Sampling against a loop that has no batch and no cache."""

import copy
import random

import pytest
import torch
from transformers import AutoConfig

from tests.grpo.support import STOPS, Grpo
from tests.harness.families import FAMILIES, class_for
from tests.harness.runs import TINY, merged
from trainer_core import Recipe, UserError
from trainer_core.estimate.planner import Planner
from trainer_core.evaluate.likelihood import likelihoods
from trainer_core.generate.caches import Prefixes
from trainer_core.generate.decoding import Decoding, decode, drawn
from trainer_core.generate.sequences import Sequences
from trainer_core.model.kernels import cpu_products
from trainer_core.plugins.backend import Layout
from trainer_core.plugins.registry import Registry
from trainer_core.tasks.grpo import task

PROMPTS = [([5, 6, 7, 8, 9, 10, 11, 12, 13], [1, 2, 3, 4]), ([20], [5, 6, 7]), ([30, 31, 32], [8, 9, 10, 1])]


def alone(model, prompt, seed, most=12):
    source, ids, entropy = random.Random(seed), [], 0.0
    while len(ids) < most and not set(ids) & set(STOPS):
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


def test_an_answer_ends_where_it_and_its_prompt_reach_the_limit(tmp_path):
    model, decoding = Grpo(tmp_path).model().eval(), Decoding(stops=(), max_new_tokens=6, max_length=9)
    *_, groups = decode(lambda fn: fn(model), model.device, [([1] * size, [0]) for size in (1, 8, 5)], decoding)
    assert [len(one.ids) for [one] in groups] == [6, 1, 4]


def test_another_samplers_log_probabilities_weigh_its_tokens(tmp_path, monkeypatch):
    factors, drawn, sample = [0.4, 0.6, 1.0, 4.0, 6.0], [], task.Grpo.sample
    keys = {"optimizer": {"name": "sgd", "lr": 0.1, "clip_norm": None}, "train": {"steps": 1, "global_batch": 1}}
    job = Grpo(tmp_path, **keys)
    model = job.model()

    def logs_of(prompt, ids):
        logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
        return logits.log_softmax(-1)[range(len(ids)), ids]

    def foreign(self, batches, turn):
        [[(prompt, _)]], [[own]] = batches, sample(self, batches, turn)
        drawn.extend((prompt, one.ids) for one in own if turn.split == "train")
        off = torch.tensor(factors * 3).log()
        return [[[one._replace(log_probs=(logs_of(prompt, one.ids) - off[: len(one.ids)]).tolist()) for one in own]]]

    monkeypatch.setattr(task.Grpo, "sample", foreign)
    [record] = job.fit(data={"split": "100"})
    weights, loss = torch.tensor([0, 0.6, 1.0, 4.0, 0] * 3), 0
    for (prompt, ids), shown in zip(drawn, job.answers(), strict=True):
        loss = loss - shown["advantage"] * logs_of(prompt, ids) @ weights[: len(ids)]
    (loss / sum(len(ids) for _, ids in drawn)).backward()
    expected = torch.nn.utils.get_total_norm([one.grad for one in model.parameters()])
    assert record["grad_norm"] == pytest.approx(expected.item(), rel=1e-4)


def test_a_plan_counts_the_key_value_cache(tmp_path):
    job = Grpo(tmp_path, data={"seq_len": 2000}, train={"global_batch": 1, "micro_batch": 1})

    def planned(group):
        recipe = Recipe.load(merged(job.values, {"tasks": {"grpo": {"group": group}}}))
        return Planner(recipe, Registry(), Layout("cpu", "fp32", 1, 1)).as_written().bytes

    cache = job.model()(torch.zeros(1, 2000, dtype=torch.long)).past_key_values
    size = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    assert planned(300) - planned(200) == pytest.approx(100 * size, rel=0.02)


@pytest.mark.parametrize("with_onednn", [False, True])
def test_a_wide_model_decodes_as_in_transformers(tmp_path, monkeypatch, with_onednn):
    monkeypatch.setattr(cpu_products, "prefers_onednn", lambda: with_onednn)
    wide = TINY | {"hidden_size": 512, "intermediate_size": 600, "num_hidden_layers": 1, "mlp_bias": True}
    model, prompts = Grpo(tmp_path, wide).model().eval(), torch.randint(256, (9, 8))
    torch.nn.init.normal_(model.model.layers[0].mlp.up_proj.bias)
    expected = model(prompts).logits[:, -1]
    with cpu_products.fast_products(model.device), torch.no_grad():
        batch = Sequences(prompts[:, :-1].tolist(), model.device)
        batch.next_logits(model)
        batch.append(prompts[:, -1])
        with torch.profiler.profile(record_shapes=True) as profile:
            torch.testing.assert_close(batch.next_logits(model), expected, atol=1e-4, rtol=0)
    name, shape = ("mkldnn::_linear_pointwise", [600, 512]) if with_onednn else ("aten::mm", [600, 9])
    assert any(shape in event.input_shapes for event in profile.events() if event.name == name)


def watched(model):
    """Returns a list that gets the shape of the ids in each forward pass."""
    shapes = []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: shapes.append(tuple(ids[0].shape)))
    return shapes


CACHES = [TINY, TINY | {"model_type": "mistral", "sliding_window": 5}]


@pytest.mark.parametrize("config", CACHES)
def test_waiting_prompts_take_the_places_of_finished_answers(tmp_path, config):
    model = Grpo(tmp_path, config).model().eval()
    requests = [([*range(1, 2 + number * 5 % 13)], [2 * number, 2 * number + 1]) for number in range(12)]
    expected, shapes = [[alone(model, ids, seed, 25)[0] for seed in seeds] for ids, seeds in requests], watched(model)
    decoding = Decoding(stops=STOPS, max_new_tokens=25, temperature=0.8, at_once=6)
    *_, groups = decode(lambda fn: fn(model), model.device, requests, decoding)
    assert [[one.ids for one in group] for group in groups] == expected and max(shapes)[0] == 6
    in_turn = sum(max(len(ids) for group in expected[at : at + 3] for ids in group) for at in range(0, 12, 3))
    assert len(shapes) < in_turn if config is TINY else len(shapes) == in_turn


@torch.no_grad()
def long_requests(family):
    """For the tests of CUDA graphs. Answers end, others join, and the cache grows past 256 places."""
    torch.manual_seed(0)
    config = FAMILIES[family] | {"max_position_embeddings": 512}
    model = class_for(config).from_config(AutoConfig.for_model(**copy.deepcopy(config))).eval()
    requests = [(torch.randint(1, 200, [250 - 60 * n]).tolist(), [*range(3 * n, 3 * n + 3)]) for n in range(5)]
    return model, requests, [[alone(model, ids, seed, 25)[0] for seed in seeds] for ids, seeds in requests]


def decoded_with_graphs(model, requests):
    decoding = Decoding(stops=STOPS, max_new_tokens=25, temperature=0.8, at_once=9, cuda_graphs=True)
    *_, groups = decode(lambda fn: fn(model), model.device, requests, decoding)
    return [[one.ids for one in group] for group in groups]


def test_an_exact_run_refuses_cuda_graphs(tmp_path):
    with pytest.raises(UserError, match=r"train.cuda_graphs: an exact run cannot use it"):
        Grpo(tmp_path, train={"exact": True, "cuda_graphs": True}).fit()


@pytest.mark.parametrize("config", CACHES)
def test_a_later_turn_computes_only_its_new_tokens(tmp_path, config):
    model = Grpo(tmp_path, config).model().eval()
    decoding = Decoding(stops=STOPS, max_new_tokens=99, temperature=0.8, prefixes=Prefixes())
    prompts, shapes = [[*range(1, size)] for size in (30, 9, 17)], watched(model)
    for turn in range(3):
        requests = [(ids, [3 * turn + number]) for number, ids in enumerate(prompts)]
        expected = [alone(model, ids, seed, 99)[0] for ids, [seed] in requests]
        shapes.clear()
        *_, groups = decode(lambda fn: fn(model), model.device, requests, decoding)
        assert [one.ids for [one] in groups] == expected
        assert shapes[0][1] == (4 if turn and config is TINY else max(map(len, prompts)))
        prompts = [ids + answer + [7] * more for ids, answer, more in zip(prompts, expected, (1, 3, 0), strict=True)]
        prompts[2] = [5, 6] if turn else prompts[2]  # as if its template had rewritten it
