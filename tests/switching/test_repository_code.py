"""Code that comes with a model runs only when the recipe allows it."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from trainer_core import UserError

CODE = """
import os
from transformers import LlamaConfig, LlamaForCausalLM

open(os.environ["RAN_MARK"], "w").close()

class LoudConfig(LlamaConfig):
    model_type = "loud"

class LoudModel(LlamaForCausalLM):
    config_class = LoudConfig

    def forward(self, input_ids, **more):
        output = super().forward(input_ids, **more)
        output.logits = output.logits * 5
        return output
"""


def test_a_models_own_code_needs_consent_and_goes_with_the_finished_model(tiny, monkeypatch):
    start, mark = tiny.folder / "start", tiny.folder / "ran"
    monkeypatch.setenv("RAN_MARK", str(mark))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tiny.folder / "modules"))
    ids = torch.stack([torch.tensor(tiny.rows()[row]["input_ids"]) for row in range(7)])
    logits = tiny.finished_model(start)(ids[:, :-1]).logits
    plain, loud = (torch.nn.functional.cross_entropy(logits.mT * gain, ids[:, 1:]).item() for gain in (1, 5))
    (start / "loud.py").write_text(CODE)
    config = json.loads((start / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "loud.LoudConfig", "AutoModelForCausalLM": "loud.LoudModel"}

    (start / "config.json").write_text(json.dumps(config))
    assert tiny.fit(stop_at=1, run_dir=str(tiny.folder / "built-in"))[0]["loss"] == pytest.approx(plain, abs=1e-5)
    (start / "config.json").write_text(json.dumps(config | {"model_type": "loud"}))
    with pytest.raises(UserError, match=r"model\.trust_remote_code: .* needs its own code, loud\.LoudModel"):
        tiny.fit()
    assert not mark.exists()

    assert tiny.fit(2, model={"trust_remote_code": True})[0]["loss"] == pytest.approx(loud, abs=1e-5)
    assert (
        type(AutoModelForCausalLM.from_pretrained(tiny.run / "model", trust_remote_code=True)).__name__ == "LoudModel"
    )
