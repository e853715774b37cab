"""The report, in a real browser."""

import json
import shutil
import time
from contextlib import contextmanager

import pytest

from tests.harness.runs import Tiny, records
from trainer_core.cli import main
from trainer_core.run import lock
from trainer_core.run.run_folder import RunFolder

MARKUP = "<!--<script><img src=x onerror=document.title=1> $data & more"
TITLES = ["Training loss", "Validation loss", "Learning rate", "Gradient norm", "Tokens a second", "Peak memory, GiB"]


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("needs Chromium on PATH, as from `apt-get install chromium`")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    tiny = Tiny(tmp_path_factory.mktemp("runs"), eval={"every": 5}, train={"skip_steps": [12]})
    tiny.fit(stop_at=4)
    tiny.fit(stop_at=8)
    tiny.fit(2)
    other, note = tiny.folder / MARKUP, {"elsewhere": {"note": "</script></script><b>bold</b>"}}
    tiny.fit(stop_at=10, run_dir=str(other), optimizer={"lr": 5e-3}, backends=note)
    return tiny.run, other


@contextmanager
def opened(browser, output, *folders):
    assert main(["report", *map(str, folders), "--output", str(output)]) == 0
    page, faults, requests = browser.new_page(offline=True), [], []
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(output.as_uri())
    yield page
    page.close()
    assert faults == []
    assert requests == [output.as_uri()]


def rows_of(page, selector):
    return [row.locator("td").all_text_contents() for row in page.locator(f"{selector} tr").all()[1:]]


def test_runs_are_overlaid_with_their_differences_and_marks(browser, runs, tmp_path):
    with opened(browser, tmp_path / "report.html", *runs) as page:
        assert page.locator("figure h2").all_text_contents() == TITLES
        assert [figure.locator(".curve").count() for figure in page.locator("figure").all()] == [2] * 6
        assert [row[:3] for row in rows_of(page, "#runs")] == [
            [" run", "finished", "20 of 20"],
            [f" {MARKUP}", "stopped", "10 of 20"],
        ]
        assert rows_of(page, "#differences") == [
            ["optimizer.lr", "0.002", "0.005"],
            ["backends.elsewhere.note", "", "</script></script><b>bold</b>"],
        ]
        assert (page.locator("img, b").count(), page.title()) == (0, "Training report")
        loss = page.locator("figure").first
        assert loss.locator(".mark title").all_text_contents() == [
            "run: resumed after step 4",
            "run: resumed after step 8 on pytorch, 2 cpu, fp32",
            "run: step 12 skipped",
        ]
        box = loss.locator("circle").nth(6).bounding_box()
        page.mouse.move(box["x"] + box["width"] / 2, box["y"])
        readings = [f"{run.name}, step 7: {records(run)[6]['loss']:.6g}" for run in runs]
        assert loss.locator(".reading div").all_text_contents() == readings
        for switch in ("#by-tokens", "#log-scale", "#runs input >> nth=1"):
            page.click(switch)
        assert page.locator(".curve").count() == 6


def test_losses_share_a_chart_only_if_they_are_of_the_same_rows(browser, runs, tmp_path):
    Tiny(tmp_path, eval={"every": 5, "max_samples": 3}).fit(stop_at=5)
    older = shutil.copytree(runs[0], tmp_path / "older")
    lines = [{name: value for name, value in one.items() if name != "data"} for one in records(older, "eval")]
    (older / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    with opened(browser, tmp_path / "report.html", *runs, tmp_path / "run", older) as page:
        figures = page.locator("figure", has_text="Validation").all()
        counts = {one.locator("h2").text_content(): one.locator(".curve").count() for one in figures}
        assert counts == {"Validation loss, set 1": 2, "Validation loss, set 2": 1, "Validation loss, set 3": 1}
        assert [row[4][-5:] for row in rows_of(page, "#runs")] == ["set 1", "set 1", "set 2", "set 3"]


def test_nodes_and_roll_backs_are_marked(browser, runs, tmp_path):
    folder = shutil.copytree(runs[0], tmp_path / "elastic")
    state = json.loads((folder / "run.json").read_text())
    for launch, nodes in zip(state["launches"], ("ab", "b", "bc"), strict=True):
        launch["nodes"] = {node: f"host-{node}" for node in nodes}
    state |= {"roll_backs": [{"to": 10, "first": 12, "last": 12}], "ceilings": [[]]}
    state["saved_at"] = state["launches"][0]["time"] + 4 * RunFolder(folder).newest_manifest().progress.seconds
    (folder / "run.json").write_text(json.dumps(state))
    with opened(browser, tmp_path / "report.html", folder) as page:
        assert [row[1] for row in rows_of(page, "#events")] == [
            "node host-a was lost, and the run went on from step 4 with 1",
            "node host-c arrived, and the run went on from step 8 with 2",
            "went back to step 10 after spikes, and passed over 12 to 12",
            "step 12 skipped",
        ]
        assert rows_of(page, "#runs")[0][-1] == "25%"


@pytest.mark.parametrize("garbled", ["", '{"step": 21, "loss": 1, "kind": "train", "z_loss": "text"}\n{"ste\n'])
def test_further_fields_are_charted_and_those_with_a_prefix_together(browser, runs, tmp_path, garbled):
    folder = shutil.copytree(runs[0], tmp_path / "further")
    layers = {f"grad_norm/layers.{number}": number + 1 for number in range(12)}
    lines = [one | layers | {"z_loss": one["step"] / 8, "<b>": 1, "note": "text"} for one in records(folder)]
    lines += [one | {"f1": 0.5} for one in records(folder, "eval")]
    scores = {"kind": "benchmark", "split": "benchmark/quiz", "acc": 0.5, "acc/easy": 0.75, "acc/hard": 0.25}
    lines += [scores | {"step": step} for step in (10, 20)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + garbled)
    with opened(browser, tmp_path / "report.html", folder) as page:
        figures = page.locator("figure").all()[len(TITLES) :]
        counts = {one.locator("h2").text_content(): one.locator(".curve").count() for one in figures}
        assert counts == {"f1 on valid": 1, "acc on benchmark/quiz": 3, "grad_norm": 12, "z_loss": 1, "<b>": 1}
        assert figures[1].locator(".legend span").all_text_contents() == ["all", "easy", "hard"]
        figures[2].locator("circle").nth(20 * 11 + 6).hover(force=True)
        readings = figures[2].locator(".reading div").all_text_contents()
        assert readings == [f"further, layers.{number}, step 7: {number + 1}" for number in range(6, 12)]
        assert page.locator("b").count() == 0


def test_a_run_that_is_still_going_or_has_logged_nothing(browser, runs, tmp_path):
    going, empty = (shutil.copytree(runs[0], tmp_path / name) for name in ("going", "empty"))
    lines = (going / "metrics.jsonl").read_text().splitlines(keepends=True)
    (going / "metrics.jsonl").write_text(lines[0] + lines[1][:20] + "\n" + lines[2] + lines[3][:30])
    (empty / "metrics.jsonl").unlink()
    with lock.locked(going), opened(browser, tmp_path / "report.html", going, empty) as page:
        assert rows_of(page, "#runs")[0][1:3] == ["running", "3 of 20"]
        assert page.locator("figure").first.locator("circle").count() == 2


def test_a_million_steps_stay_quick_and_keep_their_spike(browser, runs, tmp_path):
    folder = shutil.copytree(runs[0], tmp_path / "long")
    line = json.dumps(records(folder)[0] | {"step": "%d", "loss": "%d"}).replace('"%d"', "%d") + "\n"
    with (folder / "metrics.jsonl").open("w") as file:
        file.writelines(line % (step, 90 if step == 777_777 else 2) for step in range(1, 1_000_001))
    started = time.process_time()
    with opened(browser, tmp_path / "report.html", folder) as page:
        assert time.process_time() - started < 10
        assert rows_of(page, "#runs")[0][2].startswith("1,000,000")
        assert "80" in page.locator("figure").first.locator("text").all_text_contents()
    assert (tmp_path / "report.html").stat().st_size < 500_000
    (folder / "metrics.jsonl").unlink()


def test_a_folder_of_runs_is_told_apart_from_a_run(runs, capsys, tmp_path):
    assert main(["report", str(runs[0].parent), "--output", str(tmp_path / "report.html")]) == 2
    assert f"holds no run; did you mean {runs[1]} {runs[0]}?" in capsys.readouterr().err


def test_answers_are_text_beside_their_score(browser, runs, tmp_path):
    folder = shutil.copytree(runs[0], tmp_path / "answering")
    scored = [record | {"exact_match": record["step"] / 20} for record in records(folder, "eval")]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in scored))
    answer = {"split": "valid", "prompt": "<b>", "expected": "</script>", "stopped": False, "correct": False}
    lines = [json.dumps(answer | {"step": s, "answer": f"{MARKUP}\n{s}"}) for s in range(1, 101) for _ in range(40)]
    (folder / "answers.jsonl").write_text("\n".join(lines)[:-9])
    with opened(browser, tmp_path / "report.html", folder) as page:
        assert page.locator("figure", has_text="Exact match").locator("circle").count() == 4
        assert rows_of(page, "#answers") == [["<b>", "</script>", f"{MARKUP}\n100", "no match\ndid not stop"]] * 32
        page.select_option("#answers select", "valid at step 1")
        assert page.locator("#answers td").nth(2).text_content() == f"{MARKUP}\n1"
        assert (page.locator("#answers option").count(), page.locator("img, b").count()) == (12, 0)
