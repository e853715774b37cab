"""Tiny vision-language models with real chat templates and processors, and plain transformers loops over them."""

import copy
import json
import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.finetuning.support import task_of, write_rows
from tests.harness.families import FAMILIES
from tests.harness.runs import TOLERANCES, merged, records
from trainer_core import EnvTrainer, Recipe
from trainer_core.plugins.progress import Progress
from trainer_core.run.plan import Plan, make_plan, training_rows

_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_SMOL = {
    "template": "smolvlm",
    "tokens": {"image_token": "<image>", "eos_token": "<end_of_utterance>"},
    "more": ["<|im_start|>", "<fake_token_around_image>", "<global-img>", *_TILES],
    "images": {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 8}},
    "processor": {"image_seq_len": 4},
}
_QWEN = {
    "classes": ("Qwen3VLProcessor", "Qwen2VLImageProcessorPil"),
    "template": "qwen3_vl",
    "tokens": {"image_token": "<|image_pad|>", "eos_token": "<|im_end|>"},
    "more": ["<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
    "images": {"patch_size": 2, "size": {"shortest_edge": 16, "longest_edge": 256}},
    "processor": {},
}
_GEMMA4 = {
    "classes": ("Gemma4Processor", "Gemma4ImageProcessorPil"),
    "template": "gemma4",
    "tokens": {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>", "eos_token": "<turn|>"}
    | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
    "more": ["<|turn>", "<|video|>", "<|channel>", "<channel|>"],
    "images": {"patch_size": 2, "max_soft_tokens": 70, "pooling_kernel_size": 2},
    "processor": {"image_seq_length": 70},
    "config": {"vision_config": {"pooling_kernel_size": 2, "position_embedding_size": 160}},
}
# An image's tokens see each other, and the layers differ in their numbers of heads.
_LARGE = {"use_bidirectional_attention": "vision", "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
_LARGE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
SEEING = {
    "SmolVLM": _SMOL | {"classes": ("Idefics3Processor", "Idefics3ImageProcessorPil")},
    "SmolVLM2": _SMOL | {"classes": ("SmolVLMProcessor", "SmolVLMImageProcessorPil")},
    "Qwen3-VL": _QWEN,
    "Qwen3-VL MoE": _QWEN,
    "Qwen3.5": _QWEN,
    "Gemma 3": {
        "classes": ("Gemma3Processor", "Gemma3ImageProcessorPil"),
        "template": "gemma3",
        "tokens": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
        | {"eos_token": "<end_of_turn>"},
        "more": ["<start_of_turn>"],
        "images": {"size": {"height": 8, "width": 8}},
        "processor": {"image_seq_length": 4},
    },
    "Gemma 4": _GEMMA4,
    "Gemma 4, large": merged(_GEMMA4, {"config": {"text_config": _LARGE}}),
}
SIZES = [(24, 16), (12, 12), (9, 20), (30, 10)]


def picture(number):
    """Smooth, so that it survives being scaled down, and with no symmetry."""
    coarse = np.random.default_rng(number).integers(0, 256, (3, 3, 3), np.uint8)
    return Image.fromarray(coarse).resize(SIZES[number % len(SIZES)], Image.Resampling.BILINEAR)


def images_of_row(number):
    """Most rows have no image, so that ranks and whole micro-batches go without."""
    return {0: [number], 3: [number, number + 101]}.get(number % 5, [])


def save_model(family, folder):
    """Returns transformers' own processor, without the parts for video and audio, which need torchvision."""
    own, alphabet = SEEING[family], sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: number for number, byte in enumerate(["<pad>", *alphabet])}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    named = {name: token for name, token in own["tokens"].items() if name != "eos_token"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<bos>",
        pad_token="<pad>",
        eos_token=own["tokens"]["eos_token"],
        extra_special_tokens=named,
    )
    tokenizer.add_tokens(own["more"], special_tokens=True)
    tokenizer.chat_template = (
        Path(find_spec("trl").origin).parent / f"chat_templates/{own['template']}.jinja"
    ).read_text()
    tokenizer.save_pretrained(folder)
    whole, for_images = (getattr(transformers, name) for name in own["classes"])
    (image_processor := for_images(**own["images"])).save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(own["processor"] | {"processor_class": whole.__name__}))
    text = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    text |= {"vocab_size_per_layer_input": len(tokenizer)} if family.startswith("Gemma 4") else {}
    key = "image_token_index" if family == "Gemma 3" else "image_token_id"
    values = merged(FAMILIES[family.partition(",")[0]], {"text_config": text, key: tokenizer.image_token_id})
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(merged(values, own.get("config", {}))))
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("mm_input_projection_weight"):  # it starts as zeros, which would hide the images
            torch.nn.init.normal_(weight, std=0.2)
        if family.startswith("Gemma 4") and name.endswith("q_norm.weight"):  # its attention is not scaled down
            weight.data /= len(weight) ** 0.5
    model.save_pretrained(folder)
    lenient = type(whole.__name__, (whole,), {"check_argument_for_proper_class": lambda *_: None})
    parts = dict.fromkeys(whole.get_attributes()) | {"tokenizer": tokenizer, "image_processor": image_processor}
    if family == "SmolVLM2":  # its chats read the frame rate, with or without a video
        parts["video_processor"] = type("NoVideo", (), {"num_frames": None, "fps": None})()
    return lenient(**parts, **own["processor"], chat_template=tokenizer.chat_template)


def asked(number, load=picture):
    """A user's message as transformers takes it. A second image comes after the text."""
    images = [{"type": "image", "image": load(one)} for one in images_of_row(number)]
    text = {"type": "text", "text": f"#{number}#" + " why" * (number % 3)}
    return [{"role": "user", "content": [*images[:1], text, *images[1:]]}]


def answer_of(number, side="chosen"):
    return ("so" if side == "chosen" else "no") + " on" * (number % 4)


def said(text):
    return [{"role": "assistant", "content": [{"type": "text", "text": text}]}]


class Seeing:
    """A run of one family on rows in TRL's layout."""

    def __init__(self, folder, family, task="sft", **changes):
        self.folder, self.run, self.start, self.task = folder, folder / "run", folder / "start", task
        self.processor = save_model(family, self.start)
        base = {
            "task": task,
            "device": "cpu",
            "run_dir": str(self.run),
            "model": {"path": str(self.start)},
            "data": {
                "train": write_rows(folder / "rows.jsonl", map(self.row, range(30))),
                "valid": write_rows(folder / "valid.jsonl", map(self.row, range(30, 37))),
                "seq_len": 224 if family.startswith("Gemma 4") else 128,
            },
            "train": {"steps": 4, "global_batch": 4, "micro_batch": 1, "hang_timeout": "1m"},
            "optimizer": {"lr": 2e-3, "weight_decay": 0},
            "schedule": {"name": "constant", "warmup": 0},
            "eval": {"at_start": False},
            "observers": {"tensorboard": False},
        }
        self.values = merged(base, changes)

    def row(self, number):
        for one in images_of_row(number):
            picture(one).save(self.folder / f"{one}.png")
        prompt, row = asked(number, lambda _: None), {"images": [f"{one}.png" for one in images_of_row(number)]}
        if self.task == "sft":
            return row | {"messages": prompt + said(answer_of(number))}
        sides = {side: said(answer_of(number, side)) for side in ("chosen", "rejected")}
        return row | {"prompt": prompt} | (sides if self.task == "dpo" else {"number": number})

    def model(self, folder=None, **options):
        return transformers.AutoModelForImageTextToText.from_pretrained(folder or self.start, **options)

    def fit(self, nproc=1, stop_at=None, **changes):
        recipe = Recipe.load(merged(self.values, changes))
        EnvTrainer(recipe, nproc=nproc).fit(stop_at=stop_at)
        return records(recipe.run_dir)

    def steps(self):
        """The numbers of the examples in each row of each step, which are all that comes from the product."""
        task = task_of(self.values)
        datasets = task.datasets()
        plan = make_plan(task.recipe, datasets, Plan(), Progress())
        row = training_rows(plan, datasets)
        for step in range(1, plan.steps + 1):
            texts = (task.tokenizer.decode(task.show(row(number))["input_ids"]) for number in plan.rows_of(step))
            yield [[*map(int, re.findall(r"#(\d+)#", text))][:: 2 if self.task == "dpo" else 1] for text in texts]

    def inputs(self, messages, **options):
        return self.processor.apply_chat_template(
            messages, tokenize=True, return_dict=True, return_tensors="pt", **options
        )

    def log_probabilities(self, model, number, answer):
        """Of the answer's tokens and its end token, with one example at a time."""
        first = self.inputs(asked(number), add_generation_prompt=True)["input_ids"].shape[1]
        inputs = self.inputs(asked(number) + said(answer))
        ids = inputs["input_ids"][0]
        last = int((ids == self.processor.tokenizer.eos_token_id).nonzero()[-1])
        return model(**inputs).logits[0, first - 1 : last].log_softmax(-1).gather(1, ids[first : last + 1, None])[:, 0]

    def loss(self, model, reference, numbers):
        if self.task == "sft":
            return -torch.cat([self.log_probabilities(model, one, answer_of(one)) for one in numbers]).double().mean()

        def gain(number, side):
            now, then = (self.log_probabilities(one, number, answer_of(number, side)) for one in (model, reference))
            return now.double().sum() - then.double().sum().detach()

        margins = torch.stack([gain(one, "chosen") - gain(one, "rejected") for one in numbers])
        return -torch.nn.functional.logsigmoid(0.1 * margins).mean()

    def assert_equals_plain_loop(self, model, found, precision="fp32"):
        """Trains `model`."""
        loss_gap, norm_gap = TOLERANCES[precision]
        reference, trained = copy.deepcopy(model), [one for one in model.parameters() if one.requires_grad]
        optimizer = torch.optim.AdamW(trained, 2e-3, (0.9, 0.95), weight_decay=0)
        for record, rows in zip(found, self.steps(), strict=True):
            for weight in trained:  # an unused weight's moments decay too
                weight.grad = torch.zeros_like(weight)
            loss = self.loss(model, reference, [number for row in rows for number in row])
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
            assert record["loss"] == pytest.approx(loss.item(), abs=loss_gap, rel=0), record
            assert record["grad_norm"] == pytest.approx(norm.item(), rel=norm_gap), record
            optimizer.step()
        valid = self.loss(model, reference, range(30, 37)).item()
        assert records(self.run, "eval")[-1]["loss"] == pytest.approx(valid, abs=loss_gap, rel=0)

    def greedy(self, model, number, most):
        inputs = self.inputs(asked(number), add_generation_prompt=True)
        tokenizer = self.processor.tokenizer
        written = model.generate(
            **inputs, do_sample=False, max_new_tokens=most, suppress_tokens=[tokenizer.image_token_id]
        )
        return tokenizer.decode(written[0, inputs["input_ids"].shape[1] :]).removesuffix(tokenizer.eos_token)


def with_frozen_tower(model):
    model.requires_grad_(False)
    for part in (model.get_decoder(), model.get_output_embeddings()):
        part.requires_grad_(True)
    return model
