"""Filters, deduplication and decontamination, on real text with planted faults."""

import json
import random
from collections import Counter
from pathlib import Path

import pytest

from tests.harness.runs import shared_file
from tests.shards.support import index, texts_in, write_rows


def jaccard(one, other):
    first, second = (
        {tuple(words[at : at + 5]) for at in range(len(words) - 4)} for words in (one.split(), other.split())
    )
    return len(first & second) / len(first | second)


def edited(text, luck):
    """Returns a copy with words replaced, whose similarity to `text` is from 0.85 to 0.9, or None."""
    words = text.split()
    while (similarity := jaccard(text, " ".join(words))) > 0.9:
        words[luck.randrange(len(words))] = f"edit{luck.randrange(10**6)}"
    return " ".join(words) if similarity >= 0.85 else None


def write(path, texts):
    Path(path).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def counts_in(folder):
    return json.loads(Path(folder, "manifest.json").read_text())["counts"]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_planted_copies_and_questions_go_and_the_rest_stays():
    luck, questions = random.Random(0), shared_file("data/gsm8k_test.jsonl")
    paragraphs = (line.strip() for line in shared_file("data/wikitext2_valid.txt").read_text().splitlines())
    speeches = shared_file("data/tinyshakespeare.txt").read_text().split("\n\n")[:1500]
    real = list(dict.fromkeys(text for text in (*paragraphs, *speeches) if len(text.split()) > 20))
    luck.shuffle(real)
    asked = [json.loads(line)["question"] for line in luck.sample(questions.read_text().splitlines(), 200)]
    tainted = [f"{text}\nProblem: {question}" for text, question in zip(real[:200], asked, strict=True)]
    others, long = real[200:], [text for text in real[200:] if len(text.split()) > 100]
    near = [copy for text in long[:400] if (copy := edited(text, luck))]
    write("first.jsonl", others + tainted)
    write("second.jsonl", near + others[-200:])
    flags = ["--dedup=near", f"--decontaminate={questions}", "--shard-tokens=200K", "--workers=2"]
    index("first.jsonl", "second.jsonl", "--output=out/", *flags)
    left = Counter(texts_in("out"))
    found, lost = sum(not left[text] for text in near) / len(near), sum(not left[text] for text in others) / len(others)
    print(f"{found:.1%} of {len(near)} near copies went, and {lost:.2%} of {len(others)} others")
    assert max(left.values()) == 1 and not any(left[text] for text in tainted)
    assert len(near) > 300 and found >= 0.95 and lost < 0.005
    assert counts_in("out")["exact copies"] == 200 <= counts_in("out")["contaminated"]
    for sample in map(json.loads, Path("out/removed.jsonl").read_text().splitlines()):
        line = Path(sample["file"]).read_text().splitlines()[sample["line"] - 1]
        assert json.loads(line)["text"].startswith(sample["text"][:50])


def test_an_append_removes_the_copies_of_earlier_documents():
    texts = [" ".join(f"w{number}x{word}" for word in range(200)) for number in range(6)]
    write("first.jsonl", texts[:4])
    write("second.jsonl", [texts[4], texts[0] + " more", texts[1], texts[4], "short", "short", texts[5]])
    for file, flags in (("first.jsonl", []), ("second.jsonl", ["--append"])):
        index(file, "--output=out/", "--dedup=near", "--workers=1", *flags)
    assert texts_in("out") == [*texts[:5], "short", texts[5]]
    assert counts_in("out") == {"read": 11, "exact copies": 3, "near copies": 1}


def test_a_small_input_is_curated_here_and_searched_by_the_workers():
    write("raw.jsonl", [text := "one two three four five six", text])
    index("raw.jsonl", "--output=out/", "--dedup=near", "--workers=2")
    assert texts_in("out") == [text]


def test_the_filters_keep_what_datatroves_own_pipeline_keeps(capsys):
    from datatrove.data import Document
    from datatrove.pipeline import filters

    lines = shared_file("data/wikitext2_valid.txt").read_text().replace(" .", ".").replace(" ,", ",").splitlines()
    texts = ["\n".join(line.strip() for line in lines[at : at + 6] if line.strip()) for at in range(0, 360, 6)]
    write("raw.jsonl", texts := [*filter(None, texts), "buy now " * 99])
    names = ("gopher_repetition", "gopher_quality", "c4", "fineweb")
    index("raw.jsonl", "--output=out/", *(f"--filter={name}" for name in names))
    documents = (Document(text, id="") for text in texts)
    for kind in ("GopherRepetition", "GopherQuality", "C4Quality", "FineWebQuality"):
        documents = getattr(filters, f"{kind}Filter")().run(documents)
    assert texts_in("out") == [document.text for document in documents] and 0 < len(texts_in("out")) < len(texts)
    table = capsys.readouterr().out
    assert all(f"\n{name} " in table for name in names) and table.split("\n\n")[1].endswith(str(len(texts_in("out"))))


def test_a_users_function_sees_the_row_and_may_edit_the_text(capsys):
    texts = write_rows("raw.jsonl", 9)
    Path("own.py").write_text(
        "def even(doc):\n    doc.text += '!'\n    return doc.metadata['number'] % 2 == 0, 'odd'\n"
        "def silent(doc):\n    pass\n"
        "def broken(doc):\n    return 1 / (doc.metadata['number'] - 2) != 0\n"
    )
    index("raw.jsonl", "--output=out/", "--filter=own.py:even")
    assert (
        texts_in("out") == [f"{text}!" for text in texts[::2]]
        and '"reason": "odd"' in Path("out/removed.jsonl").read_text()
    )
    for name, message in (
        ("silent", "line 1: the filter own.py:silent returned None"),
        ("broken", "line 3: the filter"),
    ):
        index("raw.jsonl", f"--output={name}/", f"--filter=own.py:{name}", "--skip-bad", status=2)
        assert message in capsys.readouterr().err


def test_an_lm_eval_task_names_what_to_remove():
    question = "What is the name of the river that runs through the old town of Prague?"
    Path("quiz.jsonl").write_text(json.dumps({"question": question, "answer": "Vltava"}))
    task = {"task": "quiz", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "quiz.jsonl"}}}
    Path("quiz.yaml").write_text(
        json.dumps(task | {"test_split": "test", "doc_to_text": "question", "doc_to_target": "answer"})
    )
    write("raw.jsonl", ["A clean page.", f"Quiz night: {question.upper()} Nobody knew."])
    index("raw.jsonl", "--output=out/", "--decontaminate=quiz.yaml")
    assert texts_in("out") == ["A clean page."]
