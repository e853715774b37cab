"""With `data.separate_documents`, the loss is that of each document run alone through transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.harness.families import FAMILIES, tiny_model
from tests.harness.runs import TINY, Tiny
from trainer_core.errors import UserError
from trainer_core.model.families import SEPARATING_MODELS
from trainer_core.model.kernels import masks
from trainer_core.tasks.pretrain import Pretrain

pytestmark = pytest.mark.usefixtures("as_in_a_run")

END = 256
DATA = {"separate_documents": True, "seq_len": 64}
# Weights this large make any leak between documents plain.
CONFIG = TINY | {"initializer_range": 0.3, "head_dim": 8, "sliding_window": 24}
EXPERTS = {
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "num_experts": 4,
    "num_experts_per_tok": 2,
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return Tiny(tmp_path_factory.mktemp("documents"), CONFIG, data=DATA, train={"steps": 1})


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, threads that wait for each other make tiny operations a hundred times slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def loss_alone(model, rows):
    """The mean loss over the pieces between end tokens, and the number of tokens that it is over."""
    total, count = 0, 0
    for row in rows:
        ids = torch.tensor(row["input_ids"])
        for piece in ids.tensor_split(((ids == END).nonzero().flatten() + 1).tolist()):
            if len(piece) > 1:
                logits = model(piece[None, :-1]).logits[0]
                total += torch.nn.functional.cross_entropy(logits, piece[1:], reduction="sum")
                count += len(piece) - 1
    return total / count, count


@pytest.mark.parametrize(
    ("model_type", "attention"), [*((name, None) for name in SEPARATING_MODELS), ("llama", "eager")]
)
def test_each_listed_model_keeps_documents_apart(tiny, model_type, attention):
    task = Pretrain(tiny.recipe(), None)
    rows = [task.datasets().train(7, 0)[number] for number in range(3)]
    torch.manual_seed(0)
    recent = {config["model_type"]: config for config in FAMILIES.values()}
    config = recent.get(model_type) or CONFIG | (EXPERTS if "moe" in model_type else {}) | {"model_type": model_type}
    model = tiny_model(config, attn_implementation=attention).eval()
    batch = task.collate(rows)
    masks.study_masks(model)
    assert masks.takes_spans(model) == (model.config._attn_implementation == "sdpa" and "gemma4" not in model_type)
    with torch.no_grad():
        expected, count = loss_alone(model, rows)
        joined = task.loss(model, {name: batch[name] for name in ("input_ids", "labels", "labelled")}).loss / count
        assert task.loss(model, batch).loss.item() / count == pytest.approx(expected.item(), abs=1e-5, rel=0)
    assert task.measure(batch).weight == count < 3 * 64
    assert abs(joined - expected) > 1e-4


@pytest.mark.parametrize(("env", "nproc"), [("pytorch", 1), ("bmtrain", 2), ("deepspeed", 2)])
def test_a_step_on_each_engine_has_the_loss_and_gradient_of_the_documents_alone(tiny, env, nproc):
    model = AutoModelForCausalLM.from_pretrained(tiny.folder / "start")
    loss, count = loss_alone(model, [tiny.rows()[number] for number in range(7)])
    loss.backward()
    [record] = tiny.fit(nproc, env=env, run_dir=str(tiny.folder / env), model={"activation_checkpointing": nproc > 1})
    assert (record["tokens"], record["label_tokens"]) == (7 * 64, count)
    assert record["loss"] == pytest.approx(loss.item(), abs=1e-5, rel=0)
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    assert record["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "bloom"}, "bloom models are not known"),
        ({"model_type": "llama", "attn_implementation": "flash_attention_2"}, "needs the attention sdpa or eager"),
    ],
)
def test_a_model_that_might_read_across_documents_is_refused(tiny, config, message):
    with pytest.raises(UserError, match=rf"data\.separate_documents: {message}"):
        Pretrain(tiny.recipe(model={"path": None, "config": config}), None).datasets()
