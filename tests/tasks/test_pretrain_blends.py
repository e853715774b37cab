"""A recipe's data: blends, raw files and the check of its tokenizer."""

import json

import pytest
import torch

from indexed_data import build_weighted_datasets
from indexed_data.tokenizer import load_tokenizer
from tests.harness.runs import Tiny, records
from tests.indexed_data.support import megatron, write_jsonl
from trainer_core import Recipe
from trainer_core.cli import main
from trainer_core.errors import UserError
from trainer_core.tasks.pretrain import Pretrain


@pytest.fixture
def tiny(tmp_path):
    tiny = Tiny(tmp_path)
    write_jsonl(tmp_path / "letters.jsonl", [f"{chr(97 + row % 26) * (5 + row % 7)} word" for row in range(60)])
    assert main(["index", f"{tmp_path}/letters.jsonl", "--output", f"{tmp_path}/letters", "--tokenizer", "bytes"]) == 0
    return tiny


def blend(tiny, numbers=2, letters=1):
    return [{"path": f"{tiny.folder}/corpus", "weight": numbers}, {"path": f"{tiny.folder}/letters", "weight": letters}]


def datasets_of(tiny, **changes):
    return Pretrain(tiny.recipe(**changes), None).datasets()


def ids_of(rows, count=None):
    return [rows[number]["input_ids"].tolist() for number in range(len(rows) if count is None else count)]


def is_letters(ids):
    return any(97 <= token <= 122 for token in ids)


def test_a_blended_run_equals_a_plain_loop_and_scores_each_corpus(tiny, capsys, monkeypatch):
    flat = [2, f"{tiny.folder}/corpus", 1, f"{tiny.folder}/letters"]
    rows = build_weighted_datasets(flat, "90,10", [140], 16, 2023)
    monkeypatch.setattr(tiny, "rows", lambda split=0: rows[split])
    plain = tiny.plain()
    data = {"train": blend(tiny)}
    tiny.fit(data=data, stop_at=8)
    tiny.assert_equals(plain, tiny.fit(data=data))

    expected = {"valid": ids_of(rows[1], 5)}
    for name, member in zip(["valid/corpus", "valid/letters"], rows[1].members, strict=True):
        expected[name] = ids_of(member, min(5, len(member)))
    scores = {record["split"]: record["loss"] for record in records(tiny.run, "eval")}
    losses = {
        name: plain.model(torch.tensor(ids), labels=torch.tensor(ids)).loss.item() for name, ids in expected.items()
    }
    assert scores == pytest.approx(losses, abs=1e-5, rel=0)

    tokens = rows[0].members[1].tokens_per_epoch
    printed = [line.split() for line in "".join(capsys.readouterr()).splitlines()]
    assert ["letters", "33.33%", str(tokens), f"{140 / 3 * 16 / tokens:.3g}"] in printed
    assert Recipe.load(tiny.run / "recipe.yaml").data == tiny.recipe(data=data | {"bos": False}).data


def test_rows_come_from_the_corpora_in_megatrons_order(tiny):
    corpora, items = torch.zeros(500, dtype=torch.int16).numpy(), torch.zeros(500, dtype=torch.int64).numpy()
    megatron().helpers.build_blending_indices(corpora, items, [0.7, 0.3], 2, 500, False)
    rows = datasets_of(tiny, data={"train": blend(tiny, 7, 3)}).train(500, 0)
    assert list(map(is_letters, ids_of(rows))) == corpora.astype(bool).tolist()


def test_no_validation_sample_counts_twice(tiny):
    datasets = datasets_of(tiny, data={"train": blend(tiny, 1, 9)}, eval={"max_samples": 1000})
    letters = [ids for ids in ids_of(datasets.valid) if is_letters(ids)]
    assert letters == ids_of(datasets.valid_parts["letters"])
    assert len(letters) < len(datasets.valid)


def test_a_corpus_with_no_weight_is_left_out_and_another_weight_is_other_data(tiny):
    alone = datasets_of(tiny)
    unweighted = datasets_of(tiny, data={"train": [*blend(tiny, 5, 0), {"path": "absent", "weight": 0}]})
    assert ids_of(unweighted.train(50, 1)) == ids_of(alone.train(50, 1))
    fingerprints = [
        datasets_of(tiny, data={"train": blend(tiny, *pair)}).fingerprint for pair in [(2, 1), (4, 2), (1, 2)]
    ]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2] != alone.fingerprint == unweighted.fingerprint


def test_raw_files_are_read_with_the_recipes_options(tiny):
    (tiny.folder / "a.csv").write_bytes("id^body\n1^café café\nbad\n".encode("cp1252"))
    (tiny.folder / "b.csv").write_bytes(b"id^body\n2^tea for two\n")
    (tiny.folder / "c.txt").write_text("one line here\nand one more\n")
    valid = [
        {"path": [f"{tiny.folder}/a.csv", f"{tiny.folder}/b.csv"], "weight": 1, "field": "body", "name": "drinks"},
        {"path": f"{tiny.folder}/*.txt", "weight": 1, "text_unit": "line", "name": "lines"},
    ]
    data = {"valid": valid, "split": "100", "encoding": "cp1252", "separator": "^"}
    with pytest.raises(UserError, match=r"data\.valid\.0: .*a\.csv, line 3: .*data\.skip_bad"):
        datasets_of(tiny, data=data)
    datasets = datasets_of(tiny, data=data | {"skip_bad": True})
    texts = {
        name: [bytes(ids[:-1].tolist()).decode() for ids in rows.dataset] for name, rows in datasets.valid_parts.items()
    }
    assert texts == {"drinks": ["café café", "tea for two"], "lines": ["one line here", "and one more"]}
    assert "bad rows left out of drinks: 1" in datasets.summary[-1]


def test_another_tokenizer_than_the_datas_is_refused(tiny):
    load_tokenizer("bytes").save(tiny.folder / "swapped")
    path = tiny.folder / "swapped" / "tokenizer.json"
    stored = json.loads(path.read_text())
    vocabulary = stored["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    path.write_text(json.dumps(stored))
    model = {"tokenizer": str(path.parent)}
    with pytest.raises(UserError, match=r"data\.train: .*indexed with the tokenizer bytes.*swapped"):
        datasets_of(tiny, model=model)
    assert datasets_of(tiny, model=model, data={"check_tokenizer": False}).fingerprint == datasets_of(tiny).fingerprint

    arguments = [
        f"{tiny.folder}/letters.jsonl",
        "--output",
        f"{tiny.folder}/letters",
        "--tokenizer",
        model["tokenizer"],
    ]
    assert main(["index", *arguments]) == 0
    with pytest.raises(UserError, match=r"data\.train\.1: .*swapped, and corpus with bytes"):
        datasets_of(tiny, model={"tokenizer": None}, data={"train": blend(tiny)})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"train": [{"path": "a"}, {"path": "b", "weight": 1}]}, "data.train: a has no weight, and others have"),
        ({"train": [{"path": "a", "weight": -1}]}, "data.train.0.weight: should be greater than or equal to 0"),
        ({"train": [{"path": "a", "weight": 1, "nmae": "b"}]}, "data.train.0.nmae: unknown key; did you mean"),
        ({"train": [{"path": "a", "weight": 0}]}, "data.train: every weight is 0"),
        ({"train": [{"path": "a/web/*", "weight": 1}, {"path": "b/web", "weight": 1}]}, "2 corpora are called web"),
        ({"train": [{"path": "absent", "weight": 1}]}, "data.train.0: absent is not a file"),
        ({"train": []}, "data.train: the list is empty"),
        ({"train": {"path": "a", "weight": 1}}, "data.train: a blend is a list"),
        ({"encoding": "klingon"}, "data.encoding: The encoding 'klingon' is unknown"),
    ],
)
def test_a_mistake_is_named_by_its_key(tiny, capsys, data, message):
    assert main(["launch", tiny.file(data=data)]) == 2
    assert message in capsys.readouterr().err


def test_a_corpus_too_small_for_its_split_is_named(tiny):
    with pytest.raises(UserError, match=r"data\.split: the valid split of letters has"):
        datasets_of(tiny, data={"train": blend(tiny), "seq_len": 100})
