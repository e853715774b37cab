"""oneDNN's products give torch's own answers, and are chosen by processor and shape."""

import pytest
import torch
from torch.nn import functional

from tests.harness.runs import TINY, Tiny
from trainer_core.model.kernels import cpu_products
from trainer_core.model.kernels.chunk_scores import Scoring, Squash
from trainer_core.model.kernels.chunked_loss import chunked_loss

CPU = torch.device("cpu")


@pytest.fixture
def products(monkeypatch):
    """Turns oneDNN on, on any processor, and lists what it is given."""
    made, product = [], cpu_products.onednn_product
    kernels = [f"model.kernels.{name}" for name in ("cpu_products", "chunked_loss", "tiled_loss")]
    for module in (*kernels, "startup.summary"):
        monkeypatch.setattr(f"trainer_core.{module}.prefers_onednn", lambda: True)
    monkeypatch.setattr(cpu_products, "onednn_product", lambda *pair: made.append(len(pair[0])) or product(*pair))
    return made


@pytest.mark.parametrize(("spread", "level"), [(1, 0), (1, -110), (1, 95), (8, 0), (80, 0)])
@pytest.mark.parametrize("each", [False, True])
@pytest.mark.parametrize("trains_head", [False, True])
def test_the_loss_in_tiles_is_exact_for_logits_of_any_size(products, spread, level, each, trains_head):
    """The widest logits overflow in the tiles, and are computed again by a softmax."""
    torch.manual_seed(0)
    hidden, weight = torch.randn(700, 64) * spread / 4, torch.randn(4500, 64)
    hidden[:, 0], weight[:, 0] = 2, level
    inputs = [hidden.requires_grad_(), weight.requires_grad_()] if trains_head else [hidden.requires_grad_()]
    logits, shares = hidden.double() @ weight.double().T / 2, torch.randn(700) * 1e5 if each else torch.tensor(3.0)
    labels = torch.cat([logits[:300].argmax(1), torch.randint(4500, (396,)), torch.tensor([0, 2047, 2048, 4499])])
    theirs = functional.cross_entropy(logits, labels, reduction="none" if each else "sum").float()
    with cpu_products.fast_products(hidden.device):
        ours = chunked_loss(hidden, weight, None, labels, Scoring(Squash(0.5)), each)
        gradients = torch.autograd.grad(ours, inputs, shares)
    assert (ours - theirs).norm() < 1e-5 * theirs.norm() and (4500 in products) == (spread == 80)
    for found, expected in zip(gradients, torch.autograd.grad(theirs, inputs, shares), strict=True):
        assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_each_form_of_product_in_each_layout(products, dtype):
    torch.manual_seed(0)
    square, bias = torch.randn(300, 600).to(dtype), torch.randn(300).to(dtype)
    layouts = [square[:, :300].contiguous(), square[:, :300].contiguous().T, square[:, ::2], bias.expand(300, 300)]
    with cpu_products.fast_products(CPU), cpu_products.usable_half(CPU, dtype):
        for left, right in ((left, right) for left in layouts for right in layouts):
            exact, blank = left.double() @ right.double(), torch.empty(300, 300, dtype=dtype)
            for found, expected in [
                (left @ right, exact),
                (torch.mm(left, right, out=blank.clone()), exact),
                (torch.addmm(bias, left, right), exact + bias),
                (torch.addmm(bias, left, right, out=blank.clone()), exact + bias),
                (torch.addmm(bias, left, right, alpha=2, beta=0), 2 * exact),
                (torch.ones(300, 300).addmm_(left.float(), right.float()).to(dtype), exact + 1),
            ]:
                assert found.dtype == dtype and found.is_contiguous()
                assert (found - expected).norm() < 5 * torch.finfo(dtype).eps * expected.norm()
        # Not with factors, or with a strided right side; widening makes a dense one.
        assert len(products) == 5 * 4 * (2 if dtype == torch.float32 else 4)
        products.clear()
        square[:8] @ square.T
    square @ square.T
    assert not products


def test_a_run_equals_a_plain_loop_and_resumes_to_the_bit(tmp_path, products, capsys):
    config = TINY | {"hidden_size": 128, "intermediate_size": 256, "attention_bias": True}
    tiny = Tiny(tmp_path, config, data={"seq_len": 128}, train={"steps": 6, "global_batch": 4, "micro_batch": 4})
    unbroken = tiny.fit(run_dir=str(tmp_path / "unbroken"))
    tiny.fit(stop_at=3)
    tiny.assert_equals(tiny.plain(), resumed := tiny.fit())
    assert [record["loss"] for record in resumed] == [record["loss"] for record in unbroken]
    assert {128, 256, 257, 512} <= set(products) and "oneDNN matrix multiplication" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("vendor", "instructions", "limit", "expected"),
    [
        ("AuthenticAMD", "AVX512", None, True),
        ("AuthenticAMD", "AVX2", None, False),
        ("GenuineIntel", "AVX512", None, False),
        ("GenuineIntel", "AVX512", "AVX2", True),
    ],
)
def test_the_choice_follows_the_processor(monkeypatch, vendor, instructions, limit, expected):
    monkeypatch.setattr("pathlib.Path.read_text", lambda _: f"vendor_id : {vendor}")
    monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", lambda: instructions)
    monkeypatch.setattr("os.environ", {"MKL_ENABLE_INSTRUCTIONS": limit} if limit else {})
    found = cpu_products.prefers_onednn.__wrapped__()
    monkeypatch.undo()
    assert found == (expected and torch.backends.mkl.is_available())
