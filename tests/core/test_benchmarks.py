"""Benchmarks on sharded ranks, against lm-eval's own `hf` model on the export."""

import json
import math
import shutil

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.finetuning.support import Job, write_rows
from tests.grpo.support import PADDED, always_writing
from tests.harness.layouts import layout_keys
from tests.harness.runs import TINY, Tiny, records
from trainer_core.cli import main
from trainer_core.evaluate.likelihood import likelihoods
from trainer_core.model.kernels.output_layer import study_output_layer

lm_eval = pytest.importorskip("lm_eval")

SHORT = TINY | {"max_position_embeddings": 64}
# Its metrics tell any two answers apart, and it draws from the global generators, as some published tasks do.
FUNCTIONS = """
import os, random, zlib
import numpy, torch

def question(doc):
    return f"{random.randrange(9)} {numpy.random.randint(9)} {int(torch.randint(9, ()))} {doc['q']}"

def chosen(doc, results):
    chances = [chance for chance, _ in results]
    return {"total": sum(n * chance for n, chance in enumerate(chances, 1)), "greedy": sum(g for _, g in results)}

def written(doc, results):
    if results[0] and os.path.exists(os.path.join(os.path.dirname(__file__), "fail")):
        raise ValueError("no way")
    return {"digest": zlib.crc32(f"{doc['q']}/{results[0]}".encode()), "length": len(results[0])}
"""


def means(*names):
    return f"metric_list: {json.dumps([{'metric': n, 'aggregation': 'mean', 'higher_is_better': True} for n in names])}"


def write_tasks(folder):
    """Five tasks in a group. Some rows exceed the model's positions."""
    folder.mkdir()
    counts = [" ".join(str(row * step % 97) for step in range(1 + row * 5 % 37)) for row in range(1, 12)]
    rows = [{"q": q, "a": n % 3, "text": q * (n % 4)} for n, q in enumerate(counts)]
    data = f"dataset_path: json\ndataset_kwargs: {{data_files: {write_rows(folder / 'rows.jsonl', rows)}}}\n"
    data += "test_split: train\nfewshot_split: train\ndoc_to_text: '{{q}}'\n"
    choices = "output_type: multiple_choice\ndoc_to_target: a\n"
    tasks = {
        "choices": choices + "doc_to_choice: ['1', '22 3', 'no way']\nnum_fewshot: 1",
        "letters": choices + "doc_to_choice: [' ', '1', '2']\ntarget_delimiter: ''\n"
        f"process_results: !function functions.chosen\n{means('total', 'greedy')}",
        "ending": "output_type: loglikelihood\ndoc_to_target: ' {{a}}'\ndoc_to_text: !function functions.question",
        "texts": "output_type: loglikelihood_rolling\ndoc_to_target: 'x{{text}}'",
        "writing": "output_type: generate_until\ndoc_to_target: '{{a}}'\nprocess_results: !function functions.written\n"
        "generation_kwargs: {until: ['9', '2 ', '1 1', ' 3', ' 4', '6 '], max_gen_toks: 12}\n"
        + means("digest", "length"),
    }
    for name, text in tasks.items():
        (folder / f"{name}.yaml").write_text(f"task: {name}\n{data}{text}\n")
    group = {"group": "all", "task": list(tasks), "aggregate_metric_list": [{"metric": "acc"}]}
    (folder / "all.yaml").write_text(json.dumps(group))
    (folder / "functions.py").write_text(FUNCTIONS)
    return folder


def lm_evals_own(tasks, export, name="all", model=None, **options):
    from lm_eval.tasks import TaskManager

    arguments = {"pretrained": str(export), "dtype": "float32"} | (model or {})
    manager = TaskManager(include_path=tasks, include_defaults=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # which lists every package
        patch.setenv("DISABLE_MULTIPROC", "1")
        found = lm_eval.simple_evaluate(
            "hf", arguments, [name], task_manager=manager, device="cpu", bootstrap_iters=1000, **options
        )
    return {
        key.removesuffix(",none") + f"/{task}" * (task != name): value
        for task, scores in found["results"].items()
        for key, value in scores.items()
        if key.endswith(",none") and value != "N/A"
    }


def scores_in(record):
    return {name: value for name, value in record.items() if name not in ("kind", "step", "split")}


def assert_same(record, expected):
    """Perplexities magnify the rounding of a sum, so their logarithms are compared."""
    found, expected = (
        {name: math.log(value) if "perplexity" in name else value for name, value in scores.items()}
        for scores in (scores_in(record), expected)
    )

    def near(name, value):
        if "_stderr" not in name or "digest" in name:
            return pytest.approx(value, rel=0 if "digest" in name else 1e-5)
        # It is made of differences between fp32 scores, and cannot be more exact than one of those is.
        rounding = 2**-24 * abs(expected[name.replace("_stderr", "")])
        return pytest.approx(value, rel=1e-4, abs=rounding)

    assert found == {name: near(name, value) for name, value in expected.items()}


def evaluated(capsys, *words):
    capsys.readouterr()
    assert main(["eval", *map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.fixture(scope="module", autouse=True)
def _own_datasets_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("datasets")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_DATASETS_CACHE", str(folder))
        patch.setattr("datasets.config.HF_DATASETS_CACHE", folder)
        yield


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("benchmarks") / "tasks")


def scored_run(folder, tasks, config=SHORT, **changes):
    evaluation = {"benchmarks": [{"name": str(tasks / "all.yaml"), "batch_size": 4}], "benchmark_every": 25}
    train = {"steps": 40, "global_batch": 2}
    return Tiny(folder, config, eval=evaluation, data={"seq_len": 64}, optimizer={"lr": 1e-2}, train=train, **changes)


@pytest.fixture(scope="module")
def sharded(tmp_path_factory, tasks):
    tiny = scored_run(tmp_path_factory.mktemp("run"), tasks, **layout_keys("fsdp"))
    tiny.fit(2)
    return tiny, lm_evals_own(tasks, tiny.run / "model")


def test_scores_on_two_sharded_ranks_are_lm_evals_on_the_export(sharded, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    tiny, expected = sharded
    found = records(tiny.run, "benchmark")
    assert [(record["step"], record["split"]) for record in found] == [(25, "benchmark/all"), (40, "benchmark/all")]
    assert_same(found[-1], expected)
    assert 0 < expected["length/writing"] < 12 and expected["greedy/letters"] > 0
    assert {"acc_stderr", "acc_stderr/choices", "perplexity_stderr/ending"} <= expected.keys()
    assert expected["acc_stderr"] > 0
    events = EventAccumulator(str(tiny.run / "tensorboard")).Reload().Scalars("benchmark/all/acc")
    assert [event.value for event in events] == pytest.approx([record["acc"] for record in found])
    assert main(["inspect", str(tiny.run)]) == 0
    shown = capsys.readouterr().out
    assert f"benchmark/all at step 40: acc {expected['acc']:.4f} ± {expected['acc_stderr']:.4f}\n" in shown


def test_resampled_standard_errors_are_lm_evals_and_start_no_process(monkeypatch, capsys):
    from lm_eval.api import metrics

    from trainer_core.evaluate.benchmarks.standard_errors import BOOTSTRAP_ITERS, bootstrap_in_this_process

    labels, numbers = [(n % 2, n % 3 % 2) for n in range(20)], [-(n**0.5) for n in range(20)]
    cases = [(metrics.f1_score, labels, 100), (metrics.median, numbers, 1000), (metrics.perplexity, numbers, 1000)]
    monkeypatch.setattr("multiprocessing.Pool", None)
    with bootstrap_in_this_process():
        found = [metrics.stderr_for_metric(metric, BOOTSTRAP_ITERS)(items) for metric, items, _ in cases]
        assert metrics.stderr_for_metric(metrics.ter, 100)([("a b", "a c")] * 2) == "N/A"
        assert metrics.stderr_for_metric(metrics.perplexity, 100)([-1.0, -900.0]) == "N/A"
    assert capsys.readouterr() == ("", "")
    monkeypatch.setenv("DISABLE_MULTIPROC", "1")
    assert found == [metrics.bootstrap_stderr(*case) for case in cases]


def test_a_standard_error_is_named_after_its_score():
    from trainer_core.evaluate.benchmarks.suite import _metrics

    scores = {"alias": "quiz", "em,strict": 0.5, "loss,none": 2.0, "bleu,none": 9.0, "median,none": 1.0}
    errors = {"em_stderr,strict": 0.1, "loss_stderr,none": 0.2, "bleu_stderr,none": "N/A"}
    found = dict(_metrics(scores | errors | {"median_stderr,none": math.nan}))
    assert list(found) == ["em,strict", "em_stderr,strict", "loss,none", "loss_stderr,none", "bleu", "median"]


def test_a_checkpoint_is_scored_without_its_data(sharded, tasks, capsys):
    tiny, _ = sharded
    words = ["--benchmark", tasks / "letters.yaml", "--num-fewshot=2", "--limit=5", "data.train=gone"]
    found = evaluated(capsys, tiny.run, *words)
    assert found.keys() == {"step", "benchmark/letters"}
    assert_same(found["benchmark/letters"], lm_evals_own(tasks, tiny.run / "model", "letters", num_fewshot=2, limit=5))


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", ["ddp", "tp", "fsdp+cp", "bmtrain3", "deepspeed3"])
def test_every_engine_scores_alike(sharded, capsys, layout):
    (tiny, expected), keys = sharded, layout_keys(layout)
    words = [f"--env={keys['env']}", f"backends={json.dumps(keys['backends'])}", "--nproc=2"]
    assert_same(evaluated(capsys, tiny.run, *words)["benchmark/all"], expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("in_full", [[], ["lm_head"]])
def test_an_adapter_is_scored_in_chats(tmp_path, tasks, in_full):
    benchmarks = [{"name": str(tasks / "all.yaml"), "apply_chat_template": True, "max_length": 100}]
    model = {"lora": {"rank": 4, "train_in_full": in_full}, "chat_template": "plain"}
    data = {"prompt_template": "chat", "seq_len": 100}
    job = Job(tmp_path, "sft", model=model, data=data, eval={"benchmarks": benchmarks}, **layout_keys("fsdp"))
    job.fit(2, optimizer={"lr": 2e-2})
    assert main(["export", str(job.run), "--merge", "--output", str(tmp_path / "merged")]) == 0
    expected = lm_evals_own(tasks, tmp_path / "merged", model={"max_length": 100}, apply_chat_template=True)
    assert_same(records(job.run, "benchmark")[-1], expected)


@pytest.mark.parametrize("from_scratch", [False, True])
def test_no_position_is_read_that_was_never_trained(tmp_path, tasks, capsys, from_scratch):
    names = ["texts", "ending"]
    evaluation = {"benchmarks": [str(tasks / f"{name}.yaml") for name in names], "benchmark_every": 2}
    model = {"path": None, "config": SHORT} if from_scratch else {}
    phases = [{"after": 2, "data": {"seq_len": 24}}]
    tiny = Tiny(tmp_path, SHORT, model=model, eval=evaluation, train={"steps": 4}, phases=phases)
    for step, length in ((2, 16), (4, 24)):
        tiny.fit(stop_at=step)
        export = tmp_path / f"step-{step}"
        assert main(["export", str(tiny.run), "--output", str(export), "--no-check"]) == 0
        lengths = [length, length if from_scratch else 64]
        for record, name, most in zip(records(tiny.run, "benchmark")[-2:], names, lengths, strict=True):
            assert_same(record, lm_evals_own(tasks, export, name, model={"max_length": most}))
    again = evaluated(capsys, tiny.run, "--benchmark", tasks / "texts.yaml")["benchmark/texts"]
    assert_same(again, scores_in(records(tiny.run, "benchmark")[-2]))


def test_a_benchmark_asks_in_the_template_that_was_trained(tmp_path, tasks, capsys):
    text = (tasks / "writing.yaml").read_text()
    framed = shutil.copytree(tasks, tmp_path / "tasks")
    (framed / "writing.yaml").write_text(text.replace("'{{q}}'", "'Q: {{q}} A:'"))
    benchmark = {"name": str(tasks / "writing.yaml"), "apply_chat_template": True}
    keys = {"data": {"prompt_template": "Q: {prompt} A:"}, "eval": {"benchmarks": [benchmark]}, "train": {"steps": 1}}
    job = Job(tmp_path, "sft", TINY | {"initializer_range": 0.2}, **keys)
    job.fit()
    expected = lm_evals_own(framed, job.run / "model", "writing")
    assert_same(records(job.run, "benchmark")[0], expected)
    found = evaluated(capsys, job.run, "--benchmark", benchmark["name"], "data.train=gone")
    assert_same(found["benchmark/writing"], expected)


def test_a_benchmark_is_given_added_tokens_and_no_id_without_a_token(tmp_path, tasks):
    keys = {"model": {"add_tokens": ["<think>"]}, "eval": {"benchmarks": [str(tasks / "writing.yaml")]}}
    job = Job(tmp_path, "sft", PADDED, train={"steps": 1}, **keys)
    always_writing(job, 300, 257)
    job.fit()
    assert records(job.run, "benchmark")[0]["length"] == len("<think>") * 12


def test_benchmarks_change_no_bit_of_a_run_and_a_failing_one_does_not_end_it(tmp_path, tasks, capsys):
    failing = shutil.copytree(tasks, tmp_path / "tasks")
    (failing / "fail").touch()
    tiny = Tiny(tmp_path, SHORT | {"attention_dropout": 0.1}, train={"steps": 3, "exact": True})
    without = tiny.fit(run_dir=str(tmp_path / "without"))
    names = [str(failing / "writing.yaml"), str(failing / "ending.yaml")]
    found = tiny.fit(eval={"benchmarks": names, "every": 1, "at_start": True})
    assert [record["fingerprint"] for record in found] == [record["fingerprint"] for record in without]
    assert [record["step"] for record in records(tiny.run, "benchmark")] == [0, 1, 2, 3]
    output = capsys.readouterr().out
    assert f"no scores at step 3 for {names[0]}: lm-eval failed on this benchmark (ValueError: no way)" in output
    assert "benchmark/ending at step 3: perplexity" in output


def test_a_signal_saves_the_run_without_waiting_for_its_benchmarks(tmp_path, tasks, capsys):
    (plugin := tmp_path / "preempt.py").write_text(
        "import signal\nfrom trainer_core import hookimpl\n@hookimpl\ndef trainer_eval_finished():\n"
        "    signal.raise_signal(signal.SIGTERM)\n"
    )
    names = [str(tasks / "writing.yaml"), str(tasks / "ending.yaml")]
    tiny = Tiny(tmp_path, SHORT, plugins=[str(plugin)], eval={"benchmarks": names, "every": 2})
    assert main(["launch", tiny.file()]) == 143
    assert capsys.readouterr().out.count("a signal interrupted") == 1 and not records(tiny.run, "benchmark")
    assert (tiny.run / "checkpoints" / "step-00000002").is_dir()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("{{q}}", "{{question}}", "'question' is undefined"),
        ("rows.jsonl", "gone.jsonl", "gone.jsonl"),
        ("max_gen_toks: 12", "max_gen_toks: 64", "lower max_gen_toks"),
        ("max_gen_toks: 12", "max_gen_toks: 12, do_sample: true", "do_sample: True, but only greedy decoding"),
        ("task: writing", "task: writing\nunsafe_code: true", "runs the code that the model writes"),
        ("task: writing", "", "not an lm-eval task file"),
        ("task: writing", "[", "lm-eval failed on this benchmark"),
    ],
)
def test_a_bad_task_file_is_refused_before_launch(sharded, tasks, tmp_path, capsys, old, new, message):
    file = shutil.copytree(tasks, tmp_path / "tasks") / "writing.yaml"
    file.write_text(file.read_text().replace(old, new))
    assert main(["launch", sharded[0].file(), f"run_dir={tmp_path / 'run'}", f"eval.benchmarks={file}"]) == 2
    error = capsys.readouterr().err
    assert f"eval.benchmarks: {file}: " in error and message in error and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [("gone.yaml", "no such file"), pytest.param("hellaswg", "did you mean hellaswag?", marks=pytest.mark.exhaustive)],
)
def test_a_bad_name_is_refused(sharded, capsys, name, message):
    assert main(["eval", str(sharded[0].run), "--benchmark", name]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("fused", [True, False])
def test_a_long_row_has_its_whole_logits_only_where_the_loss_has(monkeypatch, fused):
    from transformers import AutoConfig, AutoModelForCausalLM

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (257,):
                sizes.append(result.numel())
            return result

    monkeypatch.setattr("trainer_core.evaluate.likelihood.rows_in_chunk", lambda *_: 64)
    config = AutoConfig.for_model(**TINY | {"model_type": "gemma2", "head_dim": 8, "final_logit_softcapping": 0.1})
    model, ids, sizes = AutoModelForCausalLM.from_config(config).eval(), torch.randint(257, (301,)).tolist(), []
    if fused:
        study_output_layer(model)
    with torch.no_grad():
        expected = -300 * model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.item()
        with Watching():
            [[(found, _)]] = likelihoods(lambda fn: fn(model), [(ids[:-1], [ids[1:]])], torch.device("cpu"))
    assert found == pytest.approx(expected, rel=1e-6) and max(sizes) == (64 if fused else 300) * 257
