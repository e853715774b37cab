"""`trainer index --output FOLDER/`."""

import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

from indexed_data import IndexedDataset
from tests.shards.support import END, contents_of, index, prefixes_in, texts_in, write_rows
from trainer_core.cli import main
from trainer_core.data.shards.corpus import open_shards
from trainer_core.data.shards.finding import find_shards
from trainer_core.index import appending, units

SMALL = "--shard-tokens=4K"


@pytest.fixture
def texts(tmp_path, monkeypatch):
    """A file that is divided, a small one, a compressed one that fills several shards, and Parquet."""
    monkeypatch.chdir(tmp_path)
    found = write_rows("raw/a.jsonl", 300) + write_rows("raw/b.jsonl", 9, 300) + write_rows("raw/c.jsonl.gz", 200, 400)
    Path("raw/c.jsonl.gz").write_bytes(gzip.compress(Path("raw/c.jsonl.gz").read_bytes(), mtime=0))
    rows = [f"<d.parquet:{row}> text" for row in (1, 2, 3)]
    pyarrow.parquet.write_table(pa.table({"text": rows}), "raw/d.parquet")
    return found + rows


def places_in(paths):
    shards = open_shards(find_shards(paths)).shards
    sources = (source for shard in shards for source in shard.sources(range(shard.documents)))
    return [f"<{Path(source['file']).name}:{source['line']}>" for source in sources]


def test_any_number_of_workers_or_array_jobs_writes_the_same_bytes(texts, capsys):
    index("raw", "--output=one/", SMALL, "--workers=1")
    index("raw", "--output=two/", SMALL, "--workers=2")
    for job in (2, 0, 1, 2):
        assert Path("array/manifest.json").exists() == ("Wrote array/" in capsys.readouterr().out)
        index("raw", "--output=array/", SMALL, f"--shard={job}/3")
    assert contents_of("one") == contents_of("two") == contents_of("array") and not Path("one/.partial").exists()
    assert texts_in("one") == texts and places_in(["one"]) == places_in(["one/*.idx"]) == [
        text.split()[0] for text in texts
    ]
    sizes = [len(IndexedDataset(prefix).tokens) for prefix in prefixes_in("one")]
    assert len(sizes) >= 6 and max(sizes) < 5200 and 3500 < sizes[0] < 4500
    assert main(["inspect", "one"]) == 0 and "Every shard is intact" in capsys.readouterr().out


def test_megatron_core_reads_every_shard(texts):
    from tests.indexed_data.support import megatron

    index("raw", "--output=out/", SMALL, "--dedup=exact")
    theirs = [megatron().indexed_dataset.IndexedDataset(str(prefix)) for prefix in prefixes_in("out")]
    assert [shard[at].tolist() for shard in theirs for at in range(len(shard))] == [[*t.encode(), END] for t in texts]


def test_a_prefix_keeps_its_lines_through_array_jobs_and_a_merge(texts):
    for job in range(5):
        index("raw", f"--output=part-{job}", f"--shard={job}/5")
    assert main(["merge", "part-*", "--output=merged"]) == 0
    found = IndexedDataset("merged").sources(range(len(texts)))
    assert [f"<{Path(one['file']).name}:{one['line']}>" for one in found] == [text.split()[0] for text in texts]
    assert {place for place in places_in(["part-*"]) if "None" not in place} < {text.split()[0] for text in texts}


def test_an_append_adds_only_new_files_and_changes_no_shard(texts, capsys):
    index("raw/[ab]*", "--output=out/", SMALL)
    before = contents_of("out")
    for words, message in [
        (["raw"], "add --append"),
        (["raw", "--append", "--no-eos"], "different start or end tokens"),
        (["raw", "--append", "--dedup=exact"], "was made with no --dedup"),
    ]:
        index(*words, "--output=out/", status=2)
        assert message in capsys.readouterr().err and contents_of("out") == before
    for _ in range(2):
        index("raw", "--output=out/", SMALL, "--append")
        assert texts_in("out") == texts
    assert [name for name, content in before.items() if contents_of("out")[name] != content] == ["manifest.json"]
    write_rows("raw/b.jsonl", 10, 300)
    index("raw", "--output=out/", "--append", status=2)
    assert "raw/b.jsonl has changed since it was added" in capsys.readouterr().err


@pytest.mark.parametrize("raw", ["raw", "s3://runs/edited"])
def test_an_append_knows_a_file_by_its_whole_content(tmp_path, monkeypatch, store, capsys, raw):
    def put(name, content):
        Path("raw", name).write_bytes(content)
        os.utime(f"raw/{name}", (0, 0))
        store.pipe(f"runs/edited/{name}", content)
        return f"{raw}/{name}"

    monkeypatch.chdir(tmp_path)
    texts, flags = write_rows("raw/a.jsonl", 3000), ("--output=out/", "--shard-tokens=60K", "--workers=1", "--append")
    original = Path("raw/a.jsonl").read_bytes()
    edited = original.replace(b"<a.jsonl:1701>", b"<z.jsonl:1701>")
    assert 65536 < original.index(b"<a.jsonl:1701>") < len(original) - 65536
    index(put("a.jsonl", original), *flags)
    with monkeypatch.context() as patch:
        patch.setattr(appending, "digest_between", lambda *_: pytest.fail("an untouched file was read again"))
        index(f"{raw}/a.jsonl", *flags)
    index(put("a.jsonl", original), put("moved.jsonl", original), *flags)
    assert texts_in("out") == texts
    index(put("a.jsonl", edited), *flags, status=2)
    assert "a.jsonl has changed since it was added" in capsys.readouterr().err
    index(put("other.jsonl", edited), *flags[:-1], "--shard=0/1", status=2)
    index(f"{raw}/other.jsonl", *flags)
    assert texts_in("out") == texts + [text.replace("<a.jsonl:1701>", "<z.jsonl:1701>") for text in texts]


def test_mistakes_with_a_folder_are_named(texts, capsys):
    index("raw/a.jsonl", "--output=out/", SMALL, "--shard=0/2")
    index("raw/a.jsonl", "--output=out/", SMALL, "--shard=1/2", "--no-eos")
    assert "other files or flags were used for 0/2" in capsys.readouterr().err
    index("raw/a.jsonl", "--output=out/", SMALL, "--shard=0/2", "--no-eos")
    index("raw/b.jsonl", "--output=single")
    for words, message in [
        (["index", "raw", "--tokenizer=bytes", "--output=out"], "out is a folder of shards"),
        (["index", "raw", "--tokenizer=bytes", "--output=single/"], "would name both"),
        (["index", "raw", "--tokenizer=bytes", "--output=new/", "--decontaminate=out"], "name the raw files"),
        (["merge", "out", "--output=joined"], "name 'out/*.idx'"),
    ]:
        assert main(words) == 2 and message in capsys.readouterr().err
    for file, quick in (("shard-00000-000.origins", 0), ("shard-00001-000.bin", 2)):
        Path("out", file).write_bytes(b"\1" * 12)
        assert main(["inspect", "out", "--quick"]) == quick and main(["inspect", "out"]) == 2


def test_a_bad_row_costs_only_the_unfinished_shards(texts, capsys, monkeypatch):
    good = Path("raw/b.jsonl").read_text()
    Path("raw/b.jsonl").write_text(good + "{broken\n")
    index("raw", "--output=out/", SMALL, status=2)
    assert "raw/b.jsonl, line 11:" in capsys.readouterr().err
    assert main(["inspect", "out"]) == 2 and "out is not finished" in capsys.readouterr().err
    index("raw", "--output=skipped/", SMALL, "--skip-bad")
    (listing,) = Path("skipped").glob("*.bad-rows.jsonl")
    assert json.loads(listing.read_text())["line"] == 11 and texts_in("skipped") == texts
    Path("raw/b.jsonl").write_text(good)
    written, write = [], units._write
    monkeypatch.setattr(
        units, "_write", lambda job, unit, *rest: written.append(unit.number) or write(job, unit, *rest)
    )
    index("raw", "--output=out/", SMALL)
    assert texts_in("out") == texts and min(written) >= 3


def test_inputs_and_output_may_be_in_a_bucket(texts, store):
    store.put("raw/", "runs/raw", recursive=True)
    store.pipe("runs/more/new.jsonl", b'{"text": "new"}\n' + Path("raw/b.jsonl").read_bytes())
    index("s3://runs/raw", "--output=s3://runs/out/", SMALL, "--dedup=exact", "--workers=1")
    index("s3://runs/more/*.jsonl", "--output=s3://runs/out/", "--dedup=exact", "--append")
    store.get("runs/out/", "out", recursive=True)
    assert texts_in("out") == [*texts, "new"] and not Path("out/.partial").exists()
    assert places_in(["s3://runs/out"])[:-1] == [text.split()[0] for text in texts]
    assert main(["inspect", "s3://runs/out"]) == 0


def test_a_hub_dataset_and_a_slice_of_it(texts):
    Path("hub").mkdir()
    Path("hub/train.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    index("hf:./hub:train", "--output=whole/")
    index("hf:./hub:train[2:5]", "--output=slice")
    assert texts_in("whole") == texts and bytes(IndexedDataset("slice")[0][:-1].tolist()).decode() == texts[2]
    assert IndexedDataset("slice").sources([2]) == [{"file": "hf:./hub:train[2:5]", "line": 3}]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--output=out", "--dedup=near"], "end --output with a slash"),
        (["--output=raw/"], "no files outside raw"),
        (["--output=./"], "no files outside"),
        (["--output=out/", "--field=body"], "there is no field 'body'"),
        (["--output=out/", "--filter=gopher"], "neither file.py:function nor a filter"),
        (["--output=out/", "--ray=127.0.0.1:9"], "cannot connect to Ray at 127.0.0.1:9"),
    ],
)
def test_what_cannot_work_is_refused(texts, capsys, words, message):
    index("raw", *words, status=2)
    assert message in capsys.readouterr().err


def test_a_ray_cluster_that_loses_a_node_and_its_driver_writes_the_same_bytes(texts):
    if subprocess.run(["unshare", "--net", "ip", "link", "set", "lo", "up"], capture_output=True).returncode:
        pytest.skip("needs a network namespace of its own, because Ray probes outside addresses")
    Path("slow.py").write_text(
        "import os, time\ndef keep(doc):\n    time.sleep(float(os.getenv('PAUSE', 0)))\n    return True"
    )
    words = ["raw", "--shard-tokens=2K", "--filter=slow.py:keep", "--dedup=exact"]
    script = Path(__file__).with_name("on_ray.py")
    command = ["unshare", "--net", sys.executable, script, "index", "--tokenizer=bytes", *words, "--output=ray/"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0 and "Continuing:" in done.stderr, done.stdout + done.stderr
    index(*words, "--output=local/", "--workers=1")
    assert contents_of("ray") == contents_of("local")
