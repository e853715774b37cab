"""Fresh weights by a hook, scaled outputs, muP, and a model class of one's own."""

import os
import subprocess
import sys

import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.harness.layouts import layout_keys
from tests.harness.runs import ROOT, TINY, Tiny, records
from tests.test_docs import blocks
from trainer_core import EnvTrainer, UserError, hookimpl

PAGE = (ROOT / "docs/guides/own-model.md").read_text()
UNTRAINED = {"train": {"steps": 1}, "schedule": {"warmup": 0}}  # the only step's rate is zero


def fresh(tmp_path, config=TINY, **changes):
    return Tiny(tmp_path, model={"path": None, "config": config}, **changes)


def test_a_hook_and_scaled_outputs_change_only_their_tensors_on_any_layout(tmp_path):
    (tmp_path / "zero.py").write_text(blocks(PAGE, "python")[1])
    tiny = fresh(tmp_path, **UNTRAINED)
    tiny.fit()
    expected = load_file(tiny.run / "model/model.safetensors")
    expected |= {name: weight / 2 for name, weight in expected.items() if "o_proj" in name or "down_proj" in name}
    expected["lm_head.weight"].zero_()
    keys = {"plugins": [str(tmp_path / "zero.py")], "model": {"init": {"scale_outputs": True}}}
    tiny.fit(2, fresh=True, **keys, **layout_keys("bmtrain3"))
    torch.testing.assert_close(load_file(tiny.run / "model/model.safetensors"), expected, rtol=0, atol=0)


def test_under_mup_a_steps_effect_does_not_grow_with_the_width(tmp_path):
    """The coordinate check of Tensor Programs V."""

    def change_of_logits(width, init):
        config = TINY | {"hidden_size": width, "intermediate_size": 2 * width, "head_dim": 8, "initializer_range": 0.1}
        config |= {"num_attention_heads": width // 8, "num_key_value_heads": width // 8}
        logits = []
        for rate in (1e-30, 1e-4):
            keys = {"train": {"steps": 2}, "optimizer": {"lr": rate}, "schedule": {"name": "constant", "warmup": 0}}
            tiny = fresh(tmp_path / f"{width}-{rate}-{len(init)}", config, **keys)
            tiny.fit(model={"init": init})
            logits.append(tiny.finished_model()(torch.tensor(tiny.rows()[0]["input_ids"])[None]).logits)
        return (logits[1] - logits[0]).std().item()

    narrow, plain, wide = (
        change_of_logits(32, {}),
        change_of_logits(256, {}),
        change_of_logits(256, {"mup_base_width": 32}),
    )
    assert 0.3 < wide / narrow < 1.5 and plain / narrow > 8


def test_what_would_do_nothing_is_refused(tmp_path):
    class Returns:
        @hookimpl
        def trainer_initialize(self, values):
            return values * 2

    tiny = fresh(tmp_path)
    with pytest.raises(UserError, match="change `values` in place"):
        EnvTrainer(tiny.recipe(), plugins=[Returns()]).fit()
    with pytest.raises(UserError, match="tie_word_embeddings=false"):
        tiny.fit(model={"init": {"mup_base_width": 8}, "config": {"tie_word_embeddings": True}})
    with pytest.raises(UserError, match=r"model\.init is for training from scratch"):
        tiny.fit(model={"init": {"scale_outputs": True}, "path": str(tmp_path / "start")})


@pytest.mark.exhaustive
def test_a_class_of_ones_own_opens_without_the_trainer(tmp_path):
    (tmp_path / "mixer.py").write_text(blocks(PAGE, "python")[0])
    keys = {"plugins": [str(tmp_path / "mixer.py")], "train": {"steps": 3}, "eval": {"max_samples": 1}}
    tiny = Tiny(tmp_path, model=yaml.safe_load(blocks(PAGE, "yaml")[0])["model"] | {"path": None}, **keys)
    tiny.fit(2, **layout_keys("fsdp"))
    (tmp_path / "mixer.py").unlink()
    program = f"""
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained({str(tiny.run / "model")!r}, trust_remote_code=True)
ids = torch.tensor({tiny.rows(1)[0]["input_ids"].tolist()})
assert "trainer_core" not in sys.modules
print(torch.nn.functional.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:]).item())
"""
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    loss = subprocess.run([sys.executable, "-c", program], env=environment, stdout=subprocess.PIPE, check=True).stdout
    assert float(loss) == pytest.approx(records(tiny.run, "eval")[-1]["loss"], abs=1e-5)
