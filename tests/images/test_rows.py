"""Images in the layouts that other tools write, photographs as people have them, and bad ones."""

import base64
import io
import json
import re
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers
from PIL import Image

from tests.finetuning.support import task_for, task_of, write_rows
from tests.grpo.support import REWARDS
from tests.harness.runs import merged, records
from tests.images.support import Seeing, asked, picture, said, with_frozen_tower
from trainer_core import UserError
from trainer_core.cli import main

PICTURE = picture(0)


def encoded(image, kind="PNG", **options):
    image.save(saved := io.BytesIO(), kind, **options)
    return saved.getvalue()


DATA = encoded(PICTURE)
BASE64 = base64.b64encode(DATA).decode()


def chat(*parts, **columns):
    return {"messages": [{"role": "user", "content": list(parts)}, {"role": "assistant", "content": "So."}], **columns}


def text(words="What?"):
    return {"type": "text", "text": words}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Seeing(tmp_path_factory.mktemp("qwen"), "Qwen3-VL")


@pytest.fixture
def opened(job, tmp_path):
    """Returns a task whose validation rows are these. The working directory is not the data's folder."""
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/a b.png").write_bytes(DATA)

    def task(rows, task="sft", model=None, **data):
        path = rows if isinstance(rows, str) else write_rows(tmp_path / "rows.jsonl", rows)
        changes = {"task": task, "model": model or {}, "data": {"train": path, "valid": path, "pack": False} | data}
        changes["data"]["pack"] = False if task == "sft" else "auto"
        return task_of(merged(job.values, changes))

    return task


def first_batch(task):
    valid = task.datasets().valid
    return task.collate([valid[0]])


def assert_as_the_processor(job, batch, *content):
    theirs = job.inputs([{"role": "user", "content": list(content)}, *said("So.")])
    assert batch["input_ids"].tolist() == theirs["input_ids"].tolist()
    assert torch.equal(batch["image/pixel_values"], theirs["pixel_values"])
    assert job.processor.tokenizer.decode(batch["labels"][batch["labels"] >= 0]) == "So.<|im_end|>"


SHAREGPT = [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "So."}]
LAYOUTS = {
    "TRL, with a part": chat({"type": "image"}, text(), images=["photos/a b.png"]),
    "TRL, with no part": chat(text(), image="photos/a b.png"),
    "TRL, with plain content": {"prompt": [{"role": "user", "content": "What?"}], "completion": "So."}
    | {"images": ["photos\\a b.png"]},
    "a prompt as text": {"prompt": "What?", "response": "So.", "image": "./photos/a b.png"},
    "LLaMA-Factory, ShareGPT": {"conversations": SHAREGPT, "images": ["photos/a b.png"]},
    "LLaMA-Factory, Alpaca": {"instruction": "<image>What?", "output": "So.", "images": '["photos/a b.png"]'},
    "OpenAI, chat": chat({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{BASE64}"}}, text()),
    "OpenAI, responses": chat({"type": "input_image", "image_url": f"data:image/png;base64,{BASE64}"}, text()),
    "Anthropic": chat(
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}, text()
    ),
    "bare base64": chat(text(), image=BASE64),
    "Axolotl, path": chat({"type": "image", "path": "photos/a b.png"}, text()),
    "Axolotl, base64": chat({"type": "image", "base64": BASE64}, text()),
    "in the part and the column": chat({"type": "image", "image": "photos/a b.png"}, text(), images=["photos/a b.png"]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_tools_layout(job, opened, layout):
    assert_as_the_processor(job, first_batch(opened([LAYOUTS[layout]])), {"type": "image", "image": PICTURE}, text())


@pytest.mark.parametrize("kind", ["parquet", "datasets", "transform", "csv"])
def test_images_in_tables_and_from_a_transform(job, opened, tmp_path, kind):
    row, data = chat({"type": "image"}, text()), {}
    if kind == "parquet":
        row["messages"][1:] = said("So.")
        table = pyarrow.Table.from_pylist([row | {"images": [{"bytes": DATA, "path": "not here.png"}]}])
        pyarrow.parquet.write_table(table, path := tmp_path / "rows.parquet")
    elif kind == "datasets":
        import datasets

        made = datasets.Dataset.from_list([{"prompt": "What?", "response": "So.", "image": PICTURE}])
        datasets.DatasetDict(train=made).save_to_disk(tmp_path / "set")
        path = f"hf:{tmp_path / 'set'}:train"
    elif kind == "csv":
        (path := tmp_path / "rows.csv").write_text("Prompt,Response,File\nWhat?,So.,a b.png\n")
        data = {"fields": {"images": "File"}, "image_dir": str(tmp_path / "photos")}
    else:
        code = f"from PIL import Image\ndef load(row): return row | dict(image=Image.open('{tmp_path}/photos/a b.png'))"
        (tmp_path / "load.py").write_text(code)
        path, data = write_rows(tmp_path / "rows.jsonl", [row]), {"transform": f"{tmp_path}/load.py:load"}
    assert_as_the_processor(job, first_batch(opened(str(path), **data)), {"type": "image", "image": PICTURE}, text())


def photographs():
    """Each file, with what a viewer shows and how far a lossy format may be from it."""
    shown = np.zeros((16, 32, 3), np.uint8)
    shown[:, :16], shown[:8, 16:], shown[8:, 16:] = (200, 30, 30), (255, 255, 255), (20, 20, 160)
    image, grey = Image.fromarray(shown), shown[..., :1].repeat(3, 2)
    for orientation, stored in {3: np.rot90(shown, 2), 6: np.rot90(shown), 8: np.rot90(shown, -1)}.items():
        (exif := Image.Exif())[0x0112] = orientation
        options = {"exif": exif, "quality": 100, "subsampling": 0}
        yield f"turned {orientation}", encoded(Image.fromarray(stored), "JPEG", **options), shown, 3
    is_white = (shown == 255).all(2, keepdims=True)
    hidden = Image.fromarray(np.where(is_white, 0, np.dstack([shown, np.full((16, 32), 255)])).astype(np.uint8))
    yield "transparent", encoded(hidden), shown, 0
    yield "transparent WebP", encoded(hidden, "WEBP", lossless=True), shown, 0
    yield "transparent GIF", encoded(hidden, "GIF"), shown, 0
    inks = np.dstack([255 - shown, np.zeros((16, 32), np.uint8)])
    yield "CMYK", encoded(Image.frombytes("CMYK", (32, 16), inks.tobytes()), "JPEG", quality=100), shown, 3
    yield "grey", encoded(Image.fromarray(grey[..., 0])), grey, 0
    yield "grey in 16 bits", encoded(Image.fromarray(grey[..., 0].astype(np.uint16) * 257)), grey, 0
    yield "WebP", encoded(image, "WEBP", lossless=True), shown, 0


@pytest.mark.parametrize(("data", "shown", "gap"), [pytest.param(*one, id=name) for name, *one in photographs()])
def test_a_photograph_is_read_as_a_viewer_shows_it(job, opened, tmp_path, data, shown, gap):
    (tmp_path / "photo.jpg").write_bytes(data)
    batch = first_batch(opened([chat(text(), image="photo.jpg")]))
    theirs = job.processor.image_processor([Image.fromarray(shown)], return_tensors="pt")
    assert torch.equal(batch["image/image_grid_thw"], theirs["image_grid_thw"])
    unit = 1 / 255 / min(job.processor.image_processor.image_std)
    torch.testing.assert_close(batch["image/pixel_values"], theirs["pixel_values"], atol=1.5 * gap * unit, rtol=0)


def test_a_large_image_is_scaled_down_first(job, opened, tmp_path):
    (large := PICTURE.resize((128, 32))).save(tmp_path / "large.png")
    batch = first_batch(opened([chat(text(), image="large.png")], model={"vision": {"max_pixels": 1024}}))
    assert_as_the_processor(job, batch, {"type": "image", "image": large.resize((64, 16))}, text())


def test_the_recipes_changes_to_the_processor_are_trained_with_and_saved(tmp_path):
    changes = {"do_image_splitting": False, "max_image_size": {"longest_edge": 4}, "image_seq_len": 1}
    job = Seeing(tmp_path, "SmolVLM", model={"vision": {"processor": changes}}, train={"steps": 1})
    found = job.fit()
    job.processor = transformers.AutoProcessor.from_pretrained(job.run / "model")
    assert job.inputs(asked(0))["pixel_values"].shape == (1, 1, 3, 4, 4)
    job.assert_equals_plain_loop(with_frozen_tower(job.model()), found)
    with pytest.raises(UserError, match=r"the tower gives \d+ features for images that the processor gives"):
        job.fit(
            run_dir=str(tmp_path / "other"), model={"vision": {"processor": {"max_image_size": {"longest_edge": 8}}}}
        )


def claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + DATA[24:29]
    return DATA[:12] + header + struct.pack(">I", zlib.crc32(header)) + DATA[33:]


def test_each_bad_row_is_reported_with_its_line_before_training(opened, tmp_path):
    files = {"cut.png": DATA[: len(DATA) // 2], "page.jpg": b"<html>", "empty.png": b"", "thin.png": b""}
    files |= {"huge.png": claiming(10_000, 10_000), "bomb.png": claiming(2**20, 2**20)}
    for name, data in (files | {"thin.png": encoded(Image.new("RGB", (900, 1)))}).items():
        (tmp_path / name).write_bytes(data)
    good, answered = "photos/a b.png", chat(text())
    answered["messages"][1]["content"] = [{"type": "image", "path": good}, text()]
    bad = [
        (chat(text(), image="gone.png"), f"there is no image file {tmp_path}/gone.png"),
        (chat(text(), image="photos"), "there is no image file"),
        (chat(text(), image="cut.png"), "cut.png is damaged"),
        (chat(text(), image="page.jpg"), "page.jpg is not a JPEG"),
        (chat(text(), image="empty.png"), "empty.png is not a JPEG"),
        (chat(text(), image="huge.png"), "huge.png has more than 80 million pixels"),
        (chat(text(), image="bomb.png"), "bomb.png has more than 80 million pixels"),
        (chat(text(), image="thin.png"), "refuses an image of 900 x 1"),
        (chat(text(), image="http://127.0.0.1:9/a.png"), "is remote, and is not fetched"),
        (chat(text(), image="data:image/png;base64,a"), "base64 text is damaged"),
        (chat(text(), image=7), "an image is given as '7'"),
        (chat({"type": "image"}, text()), "`images` is 0, and the number of places for them in its messages is 1"),
        (chat(text("<image>"), images=[good, good]), "`images` is 2, and the number of places"),
        (chat(text("<|image_pad|>")), "has the model's image token"),
        (chat(text("<|image_pad|>"), image=good), "takes for an image"),
        (chat(text(f"\ufdd0{'0' * 32} 8x8\ufdd1")), "has the model's image token"),
        (answered, "an assistant message has an image"),
        ({"text": "A caption.", "image": good}, "images need a chat"),
        (chat(text(), file_name="a.JPG"), "Set data.fields to {images: file_name}"),
        (chat(text(), videos=["a.mp4"]), "has `videos`"),
    ]
    rows = [chat(text(), image=good), *(row for row, _ in bad)]
    with pytest.raises(UserError) as error:
        opened(rows).datasets()
    lines = re.findall(r"rows.jsonl, line (\d+)((?:, line \d+)*): (.*)", error.value.problems[0].message)
    causes = {int(number): cause for first, more, cause in lines for number in (first, *re.findall(r"\d+", more))}
    for line, (_, expected) in enumerate(bad, 2):
        assert expected in causes[line]
    assert len(opened(rows, skip_bad=True).datasets().valid) == 1
    (tmp_path / "gone.png").write_bytes(DATA)
    assert len(opened(rows, skip_bad=True).datasets().valid) == 2, "the cache must notice the new file"


def test_a_model_or_a_task_that_reads_no_images_says_so(opened, tmp_path):
    for row in (LAYOUTS["TRL, with no part"], LAYOUTS["OpenAI, chat"]):
        with pytest.raises(UserError, match="this model reads only text"):
            task_for(tmp_path, [row], model={"chat_template": "plain"}).datasets()
        with pytest.raises(UserError, match="the task kto trains on only text"):
            opened([row | {"label": True}], "kto").datasets()


def test_a_row_is_never_cut_inside_an_image(job, opened):
    part, token = {"type": "image", "path": "photos/a b.png"}, job.processor.tokenizer.image_token_id
    one = job.inputs([{"role": "user", "content": [{"type": "image", "image": PICTURE}]}])["input_ids"].eq(token).sum()
    row = {"messages": chat(part, text())["messages"] + chat(text("And " * 20), part)["messages"]}
    whole, counts = first_batch(opened([row], seq_len=256))["input_ids"][0].tolist(), set()
    second = len(whole) - whole[::-1].index(token) - one
    for length in (second, second + 1, second + one - 1, second + one):
        batch = first_batch(opened([row], seq_len=int(length), too_long="truncate"))
        assert batch["input_ids"].eq(token).sum() == len(batch["image/places"]) == one * len(batch["image/order"])
        counts.add(len(batch["image/order"]))
    assert counts == {1, 2}

    # A prompt that is too long loses text, and keeps the turn that has the image.
    messages = [*chat(part, text("Look " * 30))["messages"], *chat(text("Why?"))["messages"]]
    batch = first_batch(opened([{"messages": messages, "only_last": True}], max_prompt_len=90, too_long="truncate"))
    assert batch["input_ids"].eq(token).sum() == one and (batch["labels"][0] >= 0).int().argmax() < 90
    assert "Why?" in job.processor.tokenizer.decode(batch["input_ids"][0])


@pytest.mark.parametrize("kind", ["file", "dataset"])
def test_a_copy_of_the_rows_in_another_folder_has_that_folders_images(opened, tmp_path, monkeypatch, kind):
    import datasets

    rows, pixels = [{"prompt": "What?", "response": "So.", "image": "a.png"}], []
    datasets.DatasetDict(train=datasets.Dataset.from_list(rows)).save_to_disk(tmp_path / "set")
    for number in (0, 4):
        monkeypatch.chdir(shutil.copytree(tmp_path / "set", tmp_path / f"{number}/set").parent)
        picture(number).save("a.png")
        path = write_rows(Path("rows.jsonl"), rows) if kind == "file" else "hf:set:train"
        pixels.append(first_batch(opened(path))["image/pixel_values"])
    assert not torch.equal(*pixels)


def test_a_text_template_cannot_go_around_an_image(opened):
    with pytest.raises(UserError, match="a row with images is a chat"):
        opened([LAYOUTS["a prompt as text"]], prompt_template="Q: {prompt} A:").datasets()


REPLACING = """
import pathlib, shutil
from trainer_core import api

class Replacing(api.Callback):
    def after_step(self, trainer, step):
        for file in pathlib.Path({folder!r}).glob("*.png"):
            shutil.copy({folder!r} + "/other", file)

@api.hookimpl
def trainer_register_callbacks():
    return dict(replacing=Replacing)
"""


def test_a_changed_image_is_changed_data(tmp_path, capsys):
    job = Seeing(tmp_path, "Qwen3-VL")
    (recipe := tmp_path / "recipe.json").write_text(json.dumps(job.values))
    job.fit(stop_at=1)
    picture(4).save(tmp_path / "0.png")  # of the same size, and so with the same tokens
    capsys.readouterr()
    assert main(["launch", str(recipe)]) == 2
    assert "--allow-change data" in capsys.readouterr().err


def test_validation_images_may_move_but_not_change(tmp_path, capsys, monkeypatch):
    (first := tmp_path / "first").mkdir()
    recipe = tmp_path / "recipe.json"
    recipe.write_text(json.dumps(Seeing(first, "Qwen3-VL").values).replace(f"{first}/", "./"))
    monkeypatch.chdir(first)
    assert main(["launch", str(recipe), "--stop-at", "1"]) == 0
    monkeypatch.chdir(moved := first.rename(tmp_path / "moved"))
    assert main(["launch", str(recipe), "--stop-at", "2"]) == 0
    trained = (moved / "rows.jsonl").read_text()
    held_out = (name for name in re.findall(r'"\d+\.png"', (moved / "valid.jsonl").read_text()) if name not in trained)
    with Image.open(file := moved / json.loads(next(held_out))) as image:
        image.rotate(180).save(file)
    capsys.readouterr()
    assert main(["launch", str(recipe)]) == 2
    assert "validates on have changed" in capsys.readouterr().err


@pytest.mark.parametrize("task", ["sft", "grpo"])
def test_a_run_saves_and_stops_if_an_image_changes_under_it(tmp_path, task):
    (tmp_path / "other").write_bytes(encoded(picture(99)))
    (tmp_path / "replacing.py").write_text(REPLACING.format(folder=str(tmp_path)))
    keys = {"plugins": [str(tmp_path / "replacing.py")], "callbacks": {"replacing": {}}, "train": {"steps": 9}}
    options = {"grpo": {"rewards": [f"{REWARDS}:mean_id"], "group": 2, "max_new_tokens": 2}} if task == "grpo" else {}
    job = Seeing(tmp_path, "Qwen3-VL", task, tasks=options, **keys)
    with pytest.raises(UserError, match=r"png has changed since the data was read"):
        job.fit()
    assert (job.run / f"checkpoints/step-{records(job.run)[-1]['step']:08d}").is_dir()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["--nproc=2", "backends.pytorch.context_parallel=2"], "context parallelism cannot split rows"),
        (["model.vision.train=true", "data.train={text}", "data.valid={text}"], "model.vision.train: the data has no"),
        (["model.vision.processor.patch_sise=2"], "the processor has no patch_sise; did you mean patch_size?"),
        (["model.vision.processor.size=big"], "The model's image processor does not work"),
        (["data.image_dir=gone"], "data.image_dir: there is no folder gone"),
    ],
)
def test_what_cannot_work_is_refused(job, tmp_path, capsys, changes, message):
    (recipe := tmp_path / "recipe.json").write_text(json.dumps(job.values | {"run_dir": str(tmp_path / "run")}))
    rows = write_rows(tmp_path / "text.jsonl", [chat(text(str(number))) for number in range(9)])
    assert main(["launch", str(recipe), *(one.format(text=rows) for one in changes)]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_batch_names_the_images_and_plan_counts_a_tower_that_trains(job, tmp_path, capsys):
    (recipe := tmp_path / "recipe.json").write_text(json.dumps(job.values))
    assert main(["batch", str(recipe), "--step", "1"]) == 0
    assert re.search(r"images: \S+\.png.*\n.*\n<\|vision_start\|><\|image_pad\|>\*\d+<", capsys.readouterr().out)

    def planned(*changes):
        frozen = "model.freeze=[visual]"  # so that only the activations differ
        assert main(["plan", str(recipe), "--json", frozen, *changes]) == 0
        out, err = capsys.readouterr()
        assert "rough guess" not in out + err
        return json.loads(out)["memory"]

    assert planned("model.vision.train=true") > planned()
