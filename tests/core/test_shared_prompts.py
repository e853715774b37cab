"""Rows that start alike are computed once, and give the losses and gradients of each row alone in transformers."""

import copy

import pytest
import torch
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM

from tests.core.test_rotary import LONGROPE
from tests.finetuning.support import Job
from tests.harness.families import FAMILIES, class_for
from tests.harness.runs import TINY, TOLERANCES
from trainer_core.model.families import SEPARATING_MODELS
from trainer_core.model.kernels import masks, output_layer
from trainer_core.model.losses.next_token import hidden_states, row_losses, token_losses, with_places
from trainer_core.model.losses.shared_prompts import with_plan
from trainer_core.startup.devices import DTYPES

pytestmark = pytest.mark.usefixtures("as_in_a_run")
SHARING = {name: config for name, config in FAMILIES.items() if config["model_type"] in SEPARATING_MODELS}
WINDOW = TINY | {"model_type": "mistral", "sliding_window": 6}


def examples(scale=1):
    """Three answers to one prompt, two to another that starts alike, one unrelated row, and one with no label."""
    torch.manual_seed(0)
    start, one, other, alone = (torch.randint(1, 200, (size * scale,)).tolist() for size in (4, 9, 6, 5))
    prompts = [start + one, start + other, start + one, alone, start + other, start + one, start]
    sizes = (5 * scale, 1, 2, 3, 8, 5, 0)
    return [(prompt, torch.randint(1, 200, (size,)).tolist()) for prompt, size in zip(prompts, sizes, strict=True)]


def batch_of(pairs):
    ids = [torch.tensor(prompt + answer) for prompt, answer in pairs]
    labels = [torch.tensor([-100] * (len(prompt) - 1) + answer + [-100]) for prompt, answer in pairs]
    pad = torch.nn.utils.rnn.pad_sequence
    batch = {"input_ids": pad(ids, True), "labels": pad(labels, True, -100), "lengths": torch.tensor([*map(len, ids)])}
    return with_plan(with_places(batch))


def assert_equal_each_row_alone(config, pairs, device="cpu", precision="fp32"):
    """Returns the number of positions that the model read."""
    made = AutoConfig.for_model(**copy.deepcopy(config))
    plain, read = class_for(config).from_config(made).eval(), []
    for weight in (one for one in plain.parameters() if one.ndim > 1):
        torch.nn.init.normal_(weight, std=0.1)  # so that attention is far from even
    output_layer.study_output_layer(model := copy.deepcopy(plain))
    masks.study_masks(model)
    model.to(device).get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(ids[0].numel()))
    batch, weights = batch_of(pairs), torch.linspace(-1, 2, len(pairs))
    with torch.autocast(device, DTYPES[precision], enabled=precision != "fp32"):
        ours = token_losses(model, {name: one.to(device) for name, one in batch.items()}).cpu()
    theirs = torch.zeros_like(ours)
    for row, length in enumerate(batch["lengths"]):
        logits = plain(batch["input_ids"][row, None, :length]).logits[0]
        theirs[row, :length] = functional.cross_entropy(logits, batch["labels"][row, :length], reduction="none")
    loss_gap, gradient_gap = TOLERANCES[precision]
    torch.testing.assert_close(ours, theirs, atol=loss_gap, rtol=0)
    found, expected = (
        torch.autograd.grad(losses.sum(1) @ weights, list(one.parameters()), materialize_grads=True)
        for losses, one in ((ours, model), (theirs, plain))
    )
    found, expected = (torch.cat([one.flatten().cpu() for one in gradients]) for gradients in (found, expected))
    assert (found - expected).norm() < (1e-5 if precision == "fp32" else gradient_gap) * expected.norm()
    return read[0]


@pytest.mark.parametrize("family", SHARING)
def test_each_family_that_packs(family):
    assert_equal_each_row_alone(SHARING[family], examples())


@pytest.mark.parametrize("config", [TINY, WINDOW])
def test_only_a_prompts_last_token_and_the_answer_are_computed_again(config):
    assert assert_equal_each_row_alone(config, examples()) == 18 + 7 + 3 + 8 + 9 + 6 + 1


@pytest.mark.parametrize("window", [None, 300])
def test_long_answers_get_no_square_mask(monkeypatch, window):
    attend, shapes = functional.scaled_dot_product_attention, []

    def watched(query, *others, attn_mask=None, **options):
        shapes.append(attn_mask.shape[2] if attn_mask is not None and query.shape[0] == 1 else 0)
        return attend(query, *others, attn_mask=attn_mask, **options)

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**(config := WINDOW | {"sliding_window": window})))
    masks.study_masks(model)
    assert_equal_each_row_alone(config, pairs := examples(70)[::-1])
    monkeypatch.setattr(functional, "scaled_dot_product_attention", watched)
    row_losses(model, batch_of(pairs))
    assert max(shapes) == 256


def test_rotary_frequencies_that_follow_the_length_keep_rows_whole():
    assert assert_equal_each_row_alone(LONGROPE, examples()) == 7 * 18


def test_hidden_states_and_a_changed_batch():
    model, batch = AutoModelForCausalLM.from_config(AutoConfig.for_model(**TINY)), batch_of(examples())
    masks.study_masks(model)
    is_token = torch.arange(18) < batch["lengths"][:, None]
    expected = model.model(batch["input_ids"]).last_hidden_state
    torch.testing.assert_close(hidden_states(model, batch)[is_token], expected[is_token])
    changed = with_places(batch | {"input_ids": batch["input_ids"] + torch.arange(7)[:, None]})
    torch.testing.assert_close(hidden_states(model, changed), model.model(changed["input_ids"]).last_hidden_state)


@pytest.mark.parametrize("task", ["dpo", "reward"])
def test_pairs_share_unless_the_run_is_exact(tmp_path, task):
    source = "import trainer_core\n@trainer_core.hookimpl\ndef trainer_before_backward(batch):\n"
    source += f"    open({str(tmp_path / 'seen')!r}, 'w').write(str('shared/own' in batch))\n"
    (plugin := tmp_path / "looking.py").write_text(source)
    job = Job(tmp_path, task, plugins=[str(plugin)], train={"steps": 1})
    for exact in (False, True):
        job.fit(run_dir=str(tmp_path / str(exact)), train={"exact": exact})
        assert (tmp_path / "seen").read_text() == str(not exact)
