"""The report, in a real browser."""

import json
import re
import shutil
import time
from contextlib import contextmanager

import pytest

from tests.harness.runs import Tiny, records
from tests.images.support import Seeing, picture
from trainer_core.cli import main
from trainer_core.run import lock
from trainer_core.run.run_folder import RunFolder

MARKUP = "<!--<script><img src=x onerror=document.title=1> $data & more"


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


@pytest.fixture(scope="module")
def phased(tmp_path_factory):
    """Its third phase has not begun."""
    folder = tmp_path_factory.mktemp("phased")
    (folder / "other.jsonl").write_text(json.dumps({"text": "other words " * 20}) + "\n")
    phases = [
        {"after": 2, "data": {"seq_len": 24}},
        {"after": 4, "data": {"valid": str(folder / "other.jsonl"), "split": "100"}},
        {"after": 8, "train": {"global_batch": 3}},
    ]
    tiny = Tiny(folder, eval={"every": 2}, phases=phases)
    tiny.fit(stop_at=6)
    tiny.fit(stop_at=8, optimizer={"lr": 1e-3}, allow_change=["optimizer.lr"])
    return tiny.run


@contextmanager
def opened(browser, output, *folders, **device):
    assert main(["report", *map(str, folders), "--output", str(output)]) == 0
    page, faults, requests = browser.new_page(offline=True, **device), [], []
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(output.as_uri())
    yield page
    page.close()
    assert faults == []
    assert requests == [output.as_uri()]


def rows_of(page, selector):
    """The text of each cell, with ` | ` around small print and between lines."""
    return page.locator(f"{selector} tbody tr").evaluate_all(
        """rows => rows.map(row => [...row.cells].map(cell => [...cell.firstChild.childNodes]
            .map(node => node.matches?.("small, div") ? `\\0${node.textContent}\\0` : node.textContent)
            .join("").split("\\0").filter(Boolean).join(" | ")))"""
    )


def chart(page, title):
    return page.locator("figure").filter(has=page.get_by_text(title, exact=True).and_(page.locator("h3")))


def titles_by_group(page):
    groups = page.locator("main details").all()
    return {one.locator("h2").text_content(): one.locator("h3").all_text_contents() for one in groups}


def unfold(page):
    for summary in page.locator("details:not([open]) > summary:visible").element_handles():
        summary.click()
    page.wait_for_selector(".holder:empty", state="detached")


def rewrite(folder, lines, more=""):
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + more)


def test_runs_are_overlaid_with_their_differences_and_marks(browser, runs, tmp_path):
    with opened(browser, tmp_path / "report.html", *runs) as page:
        assert list(titles_by_group(page).items()) == [
            ("Losses", ["Training loss", "Validation loss"]),
            ("Optimisation", ["Learning rate", "Gradient norm"]),
            ("Speed and memory", ["Throughput (tokens per second)", "Peak memory (GiB)", "Wait for data (ms)"]),
        ]
        assert page.locator(".plot").count() == 4
        unfold(page)
        assert [figure.locator(".curve").count() for figure in page.locator("figure").all()] == [2] * 7
        loss, rate = chart(page, "Training loss"), chart(page, "Learning rate")
        assert rate.locator("code").text_content() == "lr"
        assert loss.locator(".plot").bounding_box()["height"] > 1.2 * rate.locator(".plot").bounding_box()["height"]
        summary, valid = rows_of(page, "#runs"), [one["loss"] for one in records(runs[0], "eval")]
        assert [row[:3] for row in summary] == [
            [" run", "finished", f"20 of 20 | {records(runs[0])[-1]['tokens']:,} tokens, 1 skipped step"],
            [f" {MARKUP}", "stopped", f"10 of 20 | {records(runs[1])[-1]['tokens']:,} tokens"],
        ]
        assert summary[0][3:5] == [
            f"{valid[0]:.4g} → {valid[-1]:.4g} | steps 5 to 20",
            f"{min(valid):.4g} | step {5 + 5 * valid.index(min(valid))}",
        ]
        assert rows_of(page, "#differences") == [
            ["optimizer.lr", "0.002", "0.005"],
            ["backends.elsewhere.note", "not set", "</script></script><b>bold</b>"],
        ]
        assert ["train.skip_steps", "[12]"] in rows_of(page, "#shared")
        assert not re.search(r"null|not set|\[\]", page.locator("#shared").text_content())
        assert (page.locator("img, b").count(), page.title()) == (0, "Training report")
        assert rows_of(page, "#events") == [
            ["run", "Resumed after step 4"],
            ["run", "Resumed after step 8 on pytorch, 2 cpu ranks, fp32"],
            ["run", "Skipped step 12"],
        ]
        assert [loss.locator(f".mark.{kind}").count() for kind in ("resume", "engine", "skip")] == [1, 1, 1]
        loss.locator("circle").nth(6).hover(force=True)
        readings = [f"{run.name}, step 7: {records(run)[6]['loss']:.6g}" for run in runs]
        assert loss.locator(".reading div").all_text_contents() == readings
        for switch in ("#by-tokens", "#log-scale", "#runs input >> nth=1"):
            page.click(switch)
        assert page.locator(".curve").count() == 7


def test_phases_and_changes_are_marked_and_validation_sets_are_explained(browser, phased, tmp_path):
    with opened(browser, tmp_path / "report.html", phased) as page:
        corpus = phased.parent / "corpus"
        assert rows_of(page, "#phases") == [
            ["Phase 1 began after step 2", "data.seq_len 16 → 24"],
            [
                "Phase 2 began after step 4",
                f"data.valid not set → {phased.parent / 'other.jsonl'} | data.split 90,10 → 100 | "
                "the validation set changed",
            ],
            ["The run was relaunched with changes after step 6", "optimizer.lr 0.002 → 0.001"],
        ]
        assert rows_of(page, "#sets") == [
            ["Validation set 1", f"Up to 5 rows (seq_len 16) held out from {corpus} (split 90,10)", "steps 2 to 4"],
            ["Validation set 2", f"Up to 5 rows (seq_len 24) of {phased.parent / 'other.jsonl'}", "steps 6 to 8"],
        ]
        assert "other.jsonl" in chart(page, "Validation loss, set 2").locator("figcaption").text_content()
        loss = chart(page, "Training loss")
        assert [text.partition(":")[0] for text in loss.locator(".mark-label").all_text_contents()] == [
            "phase 1",
            "phase 2",
            "change",
        ]
        line, dot = loss.locator(".mark.phase").first, loss.locator("circle").nth(1)
        assert float(line.get_attribute("d")[1:].partition(",")[0]) == float(dot.get_attribute("cx"))
        dot.hover(force=True)
        assert loss.locator(".reading div").last.text_content() == "Phase 1 began after step 2: data.seq_len 16 → 24"


def test_the_page_fits_a_phone_and_answers_a_tap(browser, runs, phased, tmp_path):
    folder = shutil.copytree(phased, tmp_path / ("long" * 20))
    rewrite(folder, [one | {"wide" * 30 + "/" + "part" * 30: 1} for one in records(folder)])
    answer = {"step": 1, "split": "valid", "prompt": "x" * 300, "expected": "", "answer": "y", "correct": False}
    (folder / "answers.jsonl").write_text(json.dumps(answer) + "\n")
    phone = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}
    with opened(browser, tmp_path / "report.html", runs[1], phased, folder, **phone) as page:
        unfold(page)
        loss = chart(page, "Training loss")
        loss.locator(".plot").tap()
        assert loss.locator(".reading").is_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        heights = page.locator(".plot text").evaluate_all("all => all.map(one => one.getBoundingClientRect().height)")
        assert min(heights) >= 11
        page.locator("h1").tap()
        assert not loss.locator(".reading").is_visible()


def test_losses_share_a_chart_only_if_they_are_of_the_same_rows(browser, runs, tmp_path):
    Tiny(tmp_path, eval={"every": 5, "max_samples": 3}).fit(stop_at=5)
    older = shutil.copytree(runs[0], tmp_path / "older")
    lines = [{name: value for name, value in one.items() if name != "data"} for one in records(older, "eval")]
    rewrite(older, [*lines[:-1], lines[-1] | {"loss": None}])
    with opened(browser, tmp_path / "report.html", *runs, tmp_path / "run", older) as page:
        assert [chart(page, f"Validation loss, set {n}").locator(".curve").count() for n in (1, 2, 3)] == [2, 1, 1]
        cells = [row[3] for row in rows_of(page, "#runs")]
        assert [re.search(r"set \d", cell)[0] for cell in cells] == ["set 1", "set 1", "set 2", "set 3"]
        assert "→ not finite" in cells[-1]
        assert [row[1][:12] for row in rows_of(page, "#sets")] == ["Up to 5 rows", "Up to 3 rows", "Up to 5 rows"]


def test_nodes_and_roll_backs_are_marked(browser, runs, tmp_path):
    folder = shutil.copytree(runs[0], tmp_path / "elastic")
    state = json.loads((folder / "run.json").read_text())
    for launch, nodes in zip(state["launches"], ("ab", "b", "bc"), strict=True):
        launch["nodes"] = {node: f"host-{node}" for node in nodes}
    state |= {"roll_backs": [{"to": 10, "first": 12, "last": 12}], "ceilings": [[]]}
    state["saved_at"] = state["launches"][0]["time"] + 4 * RunFolder(folder).newest_manifest().progress.seconds
    (folder / "run.json").write_text(json.dumps(state))
    with opened(browser, tmp_path / "report.html", folder) as page:
        [lost], [arrived], *others = rows_of(page, "#events")
        assert re.search("host-a.*step 4", lost) and re.search("host-c.*step 8", arrived)
        assert others == [
            ["Rolled back to step 10 after loss or gradient spikes, and skipped step 12"],
            ["Skipped step 12"],
        ]
        assert page.locator("#key > span").all_text_contents() == [
            "skipped step",
            "node lost",
            "node joined",
            "rollback",
        ]
        assert page.locator("#runs td[data-head=Goodput]").text_content() == "25%"


@pytest.mark.parametrize("garbled", ["", '{"step": 21, "loss": 1, "kind": "train", "z_loss": "text"}\n{"ste\n'])
def test_further_fields_are_charted_and_those_with_a_prefix_together(browser, runs, tmp_path, garbled):
    folder = shutil.copytree(runs[0], tmp_path / "further")
    layers = {f"grad_norm/layers.{number}": number + 1 for number in range(12)}
    further = {"z_loss": 0.1, "my_loss": 2, "<b>": 1, "<b>/<b>": 2, "reward": 0.25, "note": "text"}
    lines = [one | layers | further for one in records(folder)]
    rewrite(folder, lines + [one | {"f1": 0.5, "reward": 0.75} for one in records(folder, "eval")], garbled)
    with opened(browser, tmp_path / "report.html", folder) as page:
        unfold(page)
        groups = titles_by_group(page)
        assert groups["Losses"] == ["Training loss", "Validation loss", "Z-loss", "my_loss"]
        assert groups["Evaluation and benchmarks"] == ["f1"] and groups["Other metrics"] == ["<b>"]
        assert groups["Rewards and task metrics"] == ["Reward"] and groups["Layers"] == ["Gradient norm by layer"]
        assert chart(page, "Reward").locator(".legend > span").all_text_contents() == ["training", "validation"]
        assert chart(page, "<b>").locator(".legend > span").all_text_contents() == ["overall", "<b>"]
        assert sorted(rows_of(page, "#scores")) == [
            ["Validation f1", "0.5 → 0.5 | steps 5 to 20"],
            ["Validation reward", "0.75 → 0.75 | steps 5 to 20"],
        ]
        by_layer = chart(page, "Gradient norm by layer")
        by_layer.locator("circle").nth(20 * 11 + 6).hover(force=True)
        readings = by_layer.locator(".reading div").all_text_contents()
        assert readings == [f"layers.{number}, step 7: {number + 1}" for number in range(6, 12)]
        assert page.locator("b").count() == 0


def test_benchmark_scores_have_their_standard_errors(browser, runs, tmp_path):
    folder = shutil.copytree(runs[0], tmp_path / "scored")
    quiz, sums = ({"kind": "benchmark", "split": f"benchmark/{name}"} for name in ("quiz", "sums"))
    errors = {"acc_stderr": 0.0112, "acc_stderr/easy": 0.0041}
    lines = [
        quiz | {"step": 5, "acc": 0.2, "acc/easy": 0.3},  # from before standard errors were recorded
        quiz | {"step": 20, "acc": 0.2613, "acc/easy": 0.7518} | errors,
        *(sums | {"step": n, "exact_match,strict": 0.5, "exact_match_stderr,strict": 0.1} for n in range(1, 41)),
    ]
    rewrite(folder, lines)
    with opened(browser, tmp_path / "report.html", folder) as page:
        assert titles_by_group(page)["Evaluation and benchmarks"] == ["quiz: accuracy", "sums: exact match (strict)"]
        assert rows_of(page, "#scores") == [
            ["quiz: accuracy", "0.2 → 0.26 ± 0.01 | steps 5 to 20"],
            ["sums: exact match (strict)", "0.50 ± 0.10 → 0.50 ± 0.10 | steps 1 to 40"],
        ]
        assert rows_of(page, "#task-scores") == [["quiz / easy: accuracy", "0.3 → 0.752 ± 0.004 | steps 5 to 20"]]
        figure = chart(page, "quiz: accuracy")
        first, last = (float(dot.get_attribute("cy")) for dot in figure.locator(".line:not(.minor) circle").all())
        bar = figure.locator(".error-bar").evaluate("bar => bar.getBBox().height")
        assert bar == pytest.approx(2 * 0.0112 * (first - last) / (0.2613 - 0.2), rel=1e-3)
        figure.locator("circle").last.hover(force=True)
        readings = figure.locator(".reading div").all_text_contents()
        assert readings == ["overall, step 20: 0.26 ± 0.01", "easy, step 20: 0.752 ± 0.004"]
        assert chart(page, "sums: exact match (strict)").locator(".band").bounding_box()["height"] > 100


def test_a_run_that_is_still_going_or_has_logged_nothing(browser, runs, tmp_path):
    going, empty = (shutil.copytree(runs[0], tmp_path / name) for name in ("going", "empty"))
    lines = (going / "metrics.jsonl").read_text().splitlines(keepends=True)
    (going / "metrics.jsonl").write_text(lines[0] + lines[1][:20] + "\n" + lines[2] + lines[3][:30])
    (empty / "metrics.jsonl").unlink()
    with lock.locked(going), opened(browser, tmp_path / "report.html", going, empty) as page:
        assert rows_of(page, "#runs")[0][1] == "running" and rows_of(page, "#runs")[0][2].startswith("3 of 20")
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
    assert f"is not a run folder; did you mean {runs[1]} {runs[0]}?" in capsys.readouterr().err


def test_answers_are_text_beside_their_score(browser, runs, tmp_path):
    folder = shutil.copytree(runs[0], tmp_path / "answering")
    scored = [record | {"exact_match": record["step"] / 20} for record in records(folder, "eval")]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in scored))
    answer = {"split": "valid", "prompt": "<b>", "expected": "</script>", "stopped": False, "correct": False}
    lines = [json.dumps(answer | {"step": s, "answer": f"{MARKUP}\n{s}"}) for s in range(1, 101) for _ in range(40)]
    (folder / "answers.jsonl").write_text("\n".join(lines)[:-9])
    with opened(browser, tmp_path / "report.html", folder) as page:
        assert page.locator("figure", has_text="Exact match").locator("circle").count() == 4
        assert (
            rows_of(page, "#answers") == [["<b>", "</script>", f"{MARKUP}\n100", "no match\nhit the token limit"]] * 32
        )
        page.select_option("#answers select", "validation, step 1")
        assert page.locator("#answers td").nth(2).text_content() == f"{MARKUP}\n1"
        assert (page.locator("#answers option").count(), page.locator("img, b").count()) == (12, 0)


def test_a_prompts_images_are_shown_beside_its_answer(browser, tmp_path):
    job = Seeing(tmp_path, "Qwen3-VL", train={"steps": 1}, eval={"generate": {"max_new_tokens": 2}})
    job.fit()
    lines = (job.run / "answers.jsonl").read_text().splitlines()
    foreign = json.loads(lines[0]) | {"images": [MARKUP], "thumbnails": ["http://127.0.0.1:9/a.png"]}
    (job.run / "answers.jsonl").write_text("\n".join([*lines, json.dumps(foreign), ""]))
    with opened(browser, tmp_path / "report.html", job.run) as page:
        sizes = page.locator("#answers img").evaluate_all(
            "all => all.map(one => [one.naturalWidth, one.naturalHeight])"
        )
        assert sizes == [list(picture(number).size) for number in (30, 33, 134, 35)]
        assert MARKUP in rows_of(page, "#answers")[-1][0]
