"""The ids that are written are those that transformers' own tokenizer gives."""

import random
import subprocess
import sys

import pytest
import tokenizers

from indexed_data import DataError, IndexedDataset
from indexed_data.tokenizer import load_tokenizer
from tests.indexed_data.support import write_jsonl

RANGES = [(0, 0x7F), (0x20, 0x7E), (0x80, 0x36F), (0x2000, 0x206F), (0x4E00, 0xD7FF), (0xE000, 0x10FFFF)]
PIECES = [" ", "  ", "\n", "\r\n", " the", "'s", "1234", "<|endoftext|>", "</s>", "\ufeff"]


def unicode_texts(count):
    dice = random.Random(0)

    def piece():
        return dice.choice(PIECES) if dice.random() < 0.4 else chr(dice.randint(*dice.choice(RANGES)))

    texts = ("".join(piece() for _ in range(dice.randint(1, 60))) for _ in range(count))
    return [text for text in texts if not text.isspace()]


def reference(name):
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


@pytest.fixture
def check(index, tmp_path, monkeypatch):
    monkeypatch.setattr("indexed_data.indexing.batches._BATCH_RECORDS", 100)  # so that worker processes do the work
    texts = unicode_texts(400)

    def run(name, theirs, *flags):
        written = IndexedDataset(index(write_jsonl(tmp_path / "a.jsonl", texts), *flags, tokenizer=name))
        start = [theirs.bos_token_id] if "--bos" in flags else []
        end = [] if "--no-eos" in flags else [theirs.eos_token_id]
        trimmed = [text.lstrip() if start and text.lstrip().startswith(theirs.bos_token) else text for text in texts]
        trimmed = [text.rstrip() if end and text.rstrip().endswith(theirs.eos_token) else text for text in trimmed]
        expected = theirs(trimmed, add_special_tokens=False)["input_ids"]
        marked = [[*start * (ids[:1] != start), *ids, *end * (ids[-1:] != end)] for ids in expected if ids]
        assert [ids.tolist() for ids in written] == marked
        return written

    return run


@pytest.mark.parametrize(("name", "flags"), [("HuggingFaceTB/SmolLM2-135M", ["--bos"]), ("google-t5/t5-small", [])])
def test_random_unicode_with_published_tokenizers(check, name, flags):
    check(name, reference(name), *flags)


def test_random_unicode_with_bytes_and_its_saved_form(check, tmp_path):
    load_tokenizer("bytes").save(tmp_path / "saved")
    theirs = reference(tmp_path / "saved")
    fingerprints = {
        check(name, theirs, "--no-eos").description.tokenizer_fingerprint for name in ("bytes", tmp_path / "saved")
    }
    assert len(fingerprints) == 1


def test_ids_beyond_16_bits_are_kept_and_truncation_is_ignored_without_torch(tmp_path):
    from transformers import PreTrainedTokenizerFast

    pipeline = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(70_000)}, unk_token="w0"))
    pipeline.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    pipeline.enable_truncation(2)
    pipeline.add_special_tokens(["<end>"])
    PreTrainedTokenizerFast(tokenizer_object=pipeline, eos_token="<end>").save_pretrained(tmp_path / "wide")
    write_jsonl(tmp_path / "a.jsonl", ["w69999 w65536 w1"])
    script = "import sys; from trainer_core.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    arguments = ["index", "a.jsonl", "--output", "out", "--tokenizer", "wide"]
    subprocess.run([sys.executable, "-c", script, *arguments], cwd=tmp_path, check=True)
    assert IndexedDataset(tmp_path / "out")[0].tolist() == [69_999, 65_536, 1, 70_000]


def test_a_missing_tokenizer_folder_is_refused(tmp_path):
    with pytest.raises(DataError, match="does not exist"):
        load_tokenizer(str(tmp_path / "absent"))
