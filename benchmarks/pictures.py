"""SmolVLM-256M learns made-up names for four shapes in generated pictures: python -m benchmarks.pictures"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import transformers
from PIL import Image, ImageDraw

from benchmarks.agent import trainer
from trainer_core.run.records import read_records

NAMES = {"circle": "Dax.", "square": "Wug.", "triangle": "Fep.", "cross": "Blick."}
QUESTION = "What is this called?"
TRAINED, HELD_OUT, SIDE = 400, 100, 256
RECIPE = {
    "task": "sft",
    "model": {
        "path": "HuggingFaceTB/SmolVLM-256M-Instruct",
        "lora": {"rank": 8},
        # One tile of a quarter of the usual area, so that two cores manage it in minutes.
        "vision": {
            "processor": {"do_image_splitting": False, "max_image_size": {"longest_edge": SIDE}, "image_seq_len": 16}
        },
    },
    "data": {"train": "train.jsonl", "valid": "valid.jsonl", "seq_len": 96},
    "train": {"epochs": 1, "global_batch": 4},
    "optimizer": {"lr": 1e-3},
    "eval": {"max_samples": 20, "generate": {"max_samples": HELD_OUT, "max_new_tokens": 5, "batch_size": 10}},
}


def picture(shape: str, rng: random.Random) -> Image.Image:
    """The shape's colour, size and place, and the background's colour, say nothing about its name."""
    image = Image.new("RGB", (SIDE, SIDE), tuple(rng.randint(170, 255) for _ in range(3)))
    draw, colour, radius = ImageDraw.Draw(image), tuple(rng.randint(0, 130) for _ in range(3)), rng.randint(35, 80)
    x, y = (rng.randint(radius, SIDE - radius) for _ in range(2))
    if shape == "circle":
        draw.circle((x, y), radius, colour)
    elif shape == "cross":
        for across, down in ((radius, radius // 4), (radius // 4, radius)):
            draw.rectangle((x - across, y - down, x + across, y + down), colour)
    else:
        draw.regular_polygon((x, y, radius), 3 if shape == "triangle" else 4, fill=colour)
    return image


def write_data(folder: Path, seed: int) -> None:
    rng, rows = random.Random(seed), list[dict[str, str]]()
    for number in range(TRAINED + HELD_OUT):
        shape = list(NAMES)[number % len(NAMES)]
        picture(shape, rng).save(folder / f"{number}.jpg")
        rows.append({"prompt": QUESTION, "response": NAMES[shape], "image": f"{number}.jpg"})
    valid = rows[TRAINED:]
    shuffled = [row | {"image": other["image"]} for row, other in zip(valid, rng.sample(valid, HELD_OUT), strict=True)]
    for name, own in {"train": rows[:TRAINED], "valid": valid, "shuffled": shuffled}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))


def answers_of_transformers(folder: Path) -> list[str]:
    processor: Any = transformers.AutoProcessor.from_pretrained(folder / "merged")
    model: Any = transformers.AutoModelForImageTextToText.from_pretrained(folder / "merged", dtype="float32")
    answers = []
    for number in range(TRAINED, TRAINED + HELD_OUT):
        content = [{"type": "image", "path": str(folder / f"{number}.jpg")}, {"type": "text", "text": QUESTION}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template([{"role": "user", "content": content}], **options)
        written = model.generate(**inputs, max_new_tokens=5, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        answers.append(processor.decode(written, skip_special_tokens=True))
    return answers


def measure(seed: int, folder: Path) -> dict[str, str]:
    write_data(folder, seed)
    (folder / "shapes.yaml").write_text(json.dumps(RECIPE | {"seed": seed}))
    started, run = time.perf_counter(), folder / "runs/shapes"
    trainer(folder, "launch", "shapes.yaml")
    minutes = (time.perf_counter() - started) / 60
    before, *_, after = (one["exact_match"] for one in read_records(run) if one["kind"] == "eval")
    keys = ["data.valid=shuffled.jsonl", f"eval.max_samples={HELD_OUT}"]
    shuffled = json.loads(trainer(folder, "eval", run, "--generate", "--json", *keys))["valid"]["exact_match"]
    trainer(folder, "export", run, "--merge", "--precision", "fp32", "--output", "merged")
    ours = [json.loads(line)["answer"] for line in (run / "answers.jsonl").read_text().splitlines()][-HELD_OUT:]
    same = sum(one == other for one, other in zip(ours, answers_of_transformers(folder), strict=True))
    shares = {"Before": before, "After": after, "With the pictures shuffled": shuffled}
    more = {"The same in transformers": f"{same} of {HELD_OUT}", "Minutes": f"{minutes:.1f}"}
    return {name: f"{share:.0%}" for name, share in shares.items()} | more


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2023)
    with tempfile.TemporaryDirectory() as folder:
        found = measure(parser.parse_args().seed, Path(folder))
    print(f"| {' | '.join(found)} |\n{'|---' * len(found)}|\n| {' | '.join(found.values())} |")


if __name__ == "__main__":
    main()
