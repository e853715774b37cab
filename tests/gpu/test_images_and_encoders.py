"""Images, a classifier and an encoder-decoder on one GPU."""

import pytest

from tests.finetuning import test_classify as classifying
from tests.finetuning.test_seq2seq import T5, Seq2Seq
from tests.harness.layouts import layout_keys
from tests.images.support import Seeing

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("precision", ["fp32", "bf16"])]
TOUR = list(enumerate(("bmtrain3", "deepspeed3", "fsdp", "ddp"), 1))
GENERATE = {"generate": {"max_new_tokens": 4}}


@pytest.mark.parametrize("family", ["SmolVLM", "Qwen3-VL", "Gemma 3", "Gemma 4, large"])
def test_images(tmp_path, family, precision):
    keys = {"model": {"vision": {"train": True}}, "train": {"precision": precision}, "eval": GENERATE}
    job = Seeing(tmp_path, family, device="cuda", **keys)
    for step, layout in TOUR:
        found = job.fit(stop_at=step, **layout_keys(layout))
    job.assert_equals_plain_loop(job.model(), found, precision)


def test_a_classifier(tmp_path, precision):
    values = classifying.values_for(tmp_path, device="cuda", train={"precision": precision})
    for step, layout in TOUR:
        found = classifying.fit(values, stop_at=step, **layout_keys(layout))
    model = classifying.Classifier.from_pretrained(classifying.starting_model(values, tmp_path))
    classifying.assert_equals_plain_loop(values, "single_label", model, found, precision)


def test_an_encoder_decoder(tmp_path, precision):
    job = Seq2Seq(tmp_path, T5, device="cuda", train={"precision": precision}, eval=GENERATE)
    for step, layout in TOUR:
        found = job.fit(stop_at=step, **layout_keys(layout))
    job.assert_equals_plain_loop(job.kind.from_pretrained(job.start), found, precision)
