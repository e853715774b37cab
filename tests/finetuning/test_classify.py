"""`task: classify`, against transformers' own losses and scikit-learn's scores."""

import json
import re

import peft
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.finetuning.support import task_of, write_rows
from tests.harness.layouts import layout_keys
from tests.harness.runs import TINY, TOLERANCES, merged, records
from trainer_core import EnvTrainer, Recipe, UserError, api
from trainer_core.cli import main
from trainer_core.plugins.progress import Progress
from trainer_core.run.plan import Plan, make_plan, training_rows

Classifier = transformers.AutoModelForSequenceClassification
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "why", "so", *(f"n{number}" for number in range(40))]
_SIZES = {"vocab_size": len(WORDS), "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_SIZES |= {"intermediate_size": 48, "pad_token_id": 0, "initializer_range": 0.1}
_BERT = _SIZES | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
CONFIGS = {
    "bert": _BERT,
    "roberta": _BERT,
    "deberta-v2": _BERT | {"pooler_hidden_size": 32},
    "distilbert": {key: value for key, value in _SIZES.items() if key != "intermediate_size"}
    | {"hidden_dim": 48, "dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0},
    "modernbert": _SIZES | dict.fromkeys(("bos_token_id", "cls_token_id", "eos_token_id", "sep_token_id"), 2),
    "llama": {key: value for key, value in TINY.items() if "token" not in key and key != "model_type"},
}
LABELS = {
    "single_label": lambda number: ["red", "green", "blue"][number % 3],
    "multi_label": lambda number: [name for place, name in enumerate("abc") if number >> place & 1],
    "regression": lambda number: number % 7 / 4,
}


def texts_of(number):
    return [f"n{number}" + " why" * (number % 4), *(["so " * (1 + number % 3)] if number % 2 else [])]


def save_model(kind, folder):
    """Without a head, and with a tokenizer that has token types and no end token, as BERT's."""
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    special = [("[CLS]", 2), ("[SEP]", 3)]
    core.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", special)
    names = ["input_ids", "attention_mask", *(["token_type_ids"] if kind in ("bert", "roberta") else [])]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="[PAD]", model_input_names=names, model_max_length=64
    )
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    whole = transformers.AutoModelForCausalLM if kind == "llama" else transformers.AutoModelForMaskedLM
    whole.from_config(transformers.AutoConfig.for_model(kind, **CONFIGS[kind])).save_pretrained(folder)
    return str(folder)


def values_for(folder, kind="bert", problem="single_label", **changes):
    rows = [
        dict(zip(("text", "text_pair"), texts_of(n), strict=False)) | {"label": LABELS[problem](n)} for n in range(40)
    ]
    values = {
        "task": "classify",
        "device": "cpu",
        "run_dir": str(folder / "run"),
        "model": {"path": save_model(kind, folder / "start")},
        "data": {"train": write_rows(folder / "train.jsonl", rows[:27]), "seq_len": 32}
        | {"valid": write_rows(folder / "valid.jsonl", rows[27:])},
        "train": {"steps": 4, "global_batch": 5, "micro_batch": 2, "hang_timeout": "1m"},
        "optimizer": {"lr": 2e-3, "weight_decay": 0},
        "schedule": {"name": "constant", "warmup": 0},
        "observers": {"tensorboard": False},
    }
    return merged(values, changes)


def fit(values, nproc=1, stop_at=None, **changes):
    recipe = Recipe.load(merged(values, changes))
    EnvTrainer(recipe, nproc=nproc).fit(stop_at=stop_at)
    return records(recipe.run_dir)


def numbers_of_steps(values):
    task = task_of(values)
    datasets = api.RowFormatTask.datasets(task)  # without the check of the labels, which only a launch settles
    plan = make_plan(task.recipe, datasets, Plan(), Progress())
    row = training_rows(plan, datasets)
    for step in range(1, plan.steps + 1):
        yield [task.show(row(number))["input_ids"][1] - WORDS.index("n0") for number in plan.rows_of(step)]


def outputs(model, tokenizer, problem, numbers):
    """transformers' own loss and logits, on a batch that its tokenizer pads."""
    inputs = tokenizer.pad([tokenizer(*texts_of(number)) for number in numbers], return_tensors="pt")
    given, known = list(map(LABELS[problem], numbers)), model.config.label2id
    if problem == "multi_label":
        given = [[float(name in names) for name in sorted(known, key=known.get)] for names in given]
    labels = torch.tensor([known[one] for one in given] if problem == "single_label" else given)
    return model(**inputs, labels=labels), labels


def scores_by_others(problem, logits, labels):
    from scipy import stats
    from sklearn import metrics

    if problem == "regression":
        pair = logits[:, 0], labels
        correlations = {"pearson": stats.pearsonr(*pair)[0], "spearman": stats.spearmanr(*pair)[0]}
        return correlations | {"mae": metrics.mean_absolute_error(*pair)}
    pair = labels, logits.argmax(1) if problem == "single_label" else logits > 0
    kinds = ["macro"] if problem == "single_label" else ["macro", "micro"]
    scores = {f"{kind}_f1": metrics.f1_score(*pair, average=kind, zero_division=0) for kind in kinds}
    return scores | {"accuracy": metrics.accuracy_score(*pair)}


def assert_equals_plain_loop(values, problem, model, found, precision="fp32"):
    (loss_gap, norm_gap), tokenizer = (
        TOLERANCES[precision],
        transformers.AutoTokenizer.from_pretrained(values["model"]["path"]),
    )
    trained = [one for one in model.parameters() if one.requires_grad]
    optimizer = torch.optim.AdamW(trained, 2e-3, (0.9, 0.95), weight_decay=0)
    for record, numbers in zip(found, numbers_of_steps(values), strict=True):
        (loss := outputs(model, tokenizer, problem, numbers)[0].loss).backward()
        assert record["loss"] == pytest.approx(loss.item(), abs=loss_gap, rel=0)
        assert record["grad_norm"] == pytest.approx(torch.nn.utils.clip_grad_norm_(trained, 1.0).item(), rel=norm_gap)
        optimizer.step()
        optimizer.zero_grad()


def starting_model(values, folder):
    """With the head that a run gives it."""
    fit(
        values,
        run_dir=str(folder / "fresh"),
        device="cpu",
        train={"steps": 1, "precision": "fp32"},
        optimizer={"lr": 1e-30},
    )
    return folder / "fresh/model"


MORE = pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("kind", "problem", "lora", "tour"),
    [
        ("bert", "single_label", False, ["fsdp", "bmtrain3", "deepspeed3"]),
        ("llama", "regression", False, []),
        ("roberta", "multi_label", True, []),
        pytest.param("distilbert", "multi_label", True, ["deepspeed3", "bmtrain3", "fsdp"], marks=MORE),
        pytest.param("llama", "single_label", True, ["deepspeed2", "tp"], marks=MORE),
        pytest.param("bert", "regression", True, [], marks=MORE),
        pytest.param("modernbert", "single_label", False, ["fsdp", "deepspeed3"], marks=MORE),
        pytest.param("deberta-v2", "single_label", False, ["bmtrain3", "ddp"], marks=MORE),
    ],
)
def test_losses_and_scores_are_those_of_transformers_and_scikit_learn(tmp_path, capsys, kind, problem, lora, tour):
    values = values_for(tmp_path, kind, problem, model={"lora": {"rank": 2}} if lora else {})

    def loaded(folder):
        if not lora:
            return Classifier.from_pretrained(folder)
        config = transformers.AutoConfig.from_pretrained(folder / "base_config.json")
        base = Classifier.from_pretrained(tmp_path / "start", config=config)
        return peft.PeftModel.from_pretrained(base, folder, is_trainable=True)

    for step, layout in enumerate(tour or ["ddp"], 1):
        at_once = {"micro_batch": 1 if step == len(tour) else 2}  # so that one rank validates a filler in the end
        found = fit(values, 2 if tour else 1, step if step < len(tour) else None, train=at_once, **layout_keys(layout))
    model, folder = loaded(starting_model(values, tmp_path)), tmp_path / "run/model"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert_equals_plain_loop(values, problem, model, found)
    with torch.no_grad():
        output, labels = outputs(loaded(folder), tokenizer, problem, range(27, 40))
    expected = scores_by_others(problem, output.logits, labels) | {"loss": output.loss.item()}
    assert {name: records(tmp_path / "run", "eval")[-1][name] for name in expected} == pytest.approx(expected, abs=1e-5)

    capsys.readouterr()
    assert (
        main(["export", str(tmp_path / "run"), "--output", str(tmp_path / "out"), *(["--merge"] if lora else [])]) == 0
    )
    assert "Loaded back with transformers" in "".join(capsys.readouterr())
    with torch.no_grad():
        again, _ = outputs(Classifier.from_pretrained(tmp_path / "out"), tokenizer, problem, range(27, 40))
    torch.testing.assert_close(again.logits, output.logits, atol=1e-3, rtol=0)
    assert main(["eval", str(tmp_path / "out"), f"data.valid={tmp_path}/valid.jsonl", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["valid"]["loss"] == pytest.approx(expected["loss"], abs=1e-5)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return values_for(tmp_path_factory.mktemp("labels"))


def settled(base, folder, labels, options):
    """The problem, the names and the targets that a new run makes of these labels."""
    if isinstance(labels, str):
        (path := folder / "rows.csv").write_text(labels)
    elif hasattr(labels, "to_parquet"):
        labels.to_parquet(path := folder / "rows.parquet")
    else:
        path = write_rows(folder / "rows.jsonl", [{"text": f"n{n}", "label": one} for n, one in enumerate(labels)])
    values = merged(base, {"data": {"train": str(path), "valid": str(path)}, "tasks": {"classify": options}})
    chosen = task_of(values).defaults("tuned")
    options = {
        name: chosen[f"tasks.classify.{name}"] for name in ("problem", "labels") if f"tasks.classify.{name}" in chosen
    }
    task = task_of(merged(values, {"tasks": {"classify": options}}))
    valid = task.datasets().valid
    return (
        options["problem"],
        options["labels"],
        task.collate([valid[n] for n in range(len(valid))])["targets"].tolist(),
    )


@pytest.mark.parametrize(
    ("labels", "options", "expected"),
    [
        (["spam", "ham", " spam"], {}, ("single_label", ["ham", "spam"], [1, 0, 1])),
        ([0, 3, 1.0], {}, ("single_label", ["0", "1", "2", "3"], [0, 3, 1])),
        ([10, 2, 1], {}, ("single_label", ["1", "2", "10"], [2, 1, 0])),
        (["caf\u00e9", "cafe\u0301", "\uff41"], {}, ("single_label", ["a", "caf\u00e9"], [1, 1, 0])),
        ([True, False], {}, ("single_label", ["false", "true"], [1, 0])),
        ([1, "bad"], {"labels": ["bad", "good"]}, ("single_label", ["bad", "good"], [1, 0])),
        ([1, 0], {"labels": [1, 0]}, ("single_label", ["1", "0"], [0, 1])),
        ([1, 5], {"problem": "regression"}, ("regression", ["score"], [1, 5])),
        ([1, 0.5], {"labels": [0.5, 1]}, ("single_label", ["0.5", "1"], [1, 0])),
        ([1, 0.5], {}, ("regression", ["score"], [1, 0.5])),
        ([[2], [], [0, 1]], {}, ("multi_label", ["0", "1", "2"], [[0, 0, 1], [0, 0, 0], [1, 1, 0]])),
        ([[0.0, 1.0], [1.0, 1.0]], {}, ("multi_label", ["0", "1"], [[0, 1], [1, 1]])),
        ([[0, 1], [1]], {}, ("multi_label", ["0", "1"], [[1, 1], [0, 1]])),
        ([[True, False, False]], {"labels": list("xyz")}, ("multi_label", list("xyz"), [[1, 0, 0]])),
        ("Text,Label\nn1,0.5\nn2,2\n", {}, ("regression", ["score"], [0.5, 2])),
        ("text,label\nn1,TRUE\nn2,FALSE\n", {}, ("single_label", ["false", "true"], [1, 0])),
        ('text,labels\nn1,"[""b"", ""a""]"\nn2,a\n', {}, ("multi_label", ["a", "b"], [[1, 1], [1, 0]])),
    ],
)
def test_the_problem_and_the_labels_come_from_the_data(base, tmp_path, labels, options, expected):
    assert settled(base, tmp_path, labels, options) == expected


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (["a", "c"], {"labels": ["a", "b"]}, "line 2: the label 'c' is not one of a, b"),
        ([0.5, "high"], {}, "line 1 has the label 0.5, and .*line 2 has 'high'"),
        ([0, 1, -1], {}, "line 3 has the label -1, which often marks a row without a label"),
        (["spam", "ham", "Spam."], {}, "line 1 has the label 'spam', and .*line 3 has the label 'Spam.'"),
        ([0, 1, "n/a"], {}, "line 1 has the label 0, which is a number, and .*line 3 has the label 'n/a'"),
        ("text;label\nn1;4,5\nn2;1,25\n", {}, "a number is read only with a decimal point"),
        (["10%", "25%"], {}, "a number is read only without its unit"),
        (["a", "b, a", "c"], {}, "line 2 has the label 'b, a', and .*line 1 has the label 'a'. Several labels"),
        (["yes", "no"], {"labels": [False, True]}, "unless the recipe has it in quotes"),
        ([[0, 1, 2, 0], [1]], {}, "line 1: the row lists a label twice"),
        (["a", "a"], {}, "needs from 2 to 100,000 labels, and the data has 1"),
        (list(range(0, 3000, 100)), {}, "30 whole numbers from 0 to 2900; set it to regression"),
        ([0, 10**9], {}, "needs from 2 to 100,000 labels"),
        (["a", "b", ""], {}, "line 3: `label` is ''"),
        (["a", "b", None], {}, "line 3: a row needs `text`, and `label`"),
        ([[0.3, 0.7]], {}, "line 1: `label` holds 0.3"),
        ([["a"], "b"], {"problem": "single_label", "labels": ["a", "b"]}, "line 1: the row has the list"),
        ('text,labels\nn1,"a,b"\n', {}, "line 2: `labels` is 'a,b', which may be one label or several"),
    ],
)
def test_labels_that_are_wrong_or_ambiguous_are_refused(base, tmp_path, labels, options, message):
    with pytest.raises(UserError, match=re.compile(message, re.DOTALL)):
        settled(base, tmp_path, labels, options)


def test_a_datasets_class_labels_have_their_names_and_order(base, tmp_path):
    import datasets

    def with_classes(labels, feature):
        features = datasets.Features(text=datasets.Value("string"), label=feature)
        return datasets.Dataset.from_dict({"text": [f"n{n}" for n in range(len(labels))], "label": labels}, features)

    classes = datasets.ClassLabel(names=(names := ["positive", "negative", "neutral"]))
    single = with_classes([2, 0, 1], classes)
    assert settled(base, tmp_path, single, {}) == ("single_label", names, [2, 0, 1])
    assert settled(base, tmp_path, single, {"labels": ["NEGATIVE", "NEUTRAL", "POSITIVE"]})[2] == [1, 2, 0]
    several = with_classes([[0, 1], [1, 2]], datasets.List(classes))
    assert settled(base, tmp_path, several, {}) == ("multi_label", names, [[1, 1, 0], [0, 1, 1]])
    datasets.DatasetDict(train=single).save_to_disk(tmp_path / "set")
    task = task_of(merged(base, {"data": dict.fromkeys(("train", "valid"), f"hf:{tmp_path}/set:train")}))
    assert task.defaults("tuned")["tasks.classify.labels"] == names


def test_the_default_length_is_what_the_model_can_read(tmp_path):
    values = values_for(tmp_path, "roberta", train={"steps": 2})
    config = json.loads((tmp_path / "start/config.json").read_text())
    assert config["max_position_embeddings"] == 512
    del values["data"]["seq_len"]
    fit(values, stop_at=1)
    assert len(fit(values)) == 2 and Recipe.load(tmp_path / "run/recipe.yaml").data.seq_len == 512


@pytest.mark.parametrize("columns", [("premise", "hypothesis"), ("question", "sentence"), ("question1", "question2")])
def test_a_long_pair_is_truncated_as_the_tokenizer_does(base, tmp_path, columns):
    texts = ["why " * 30_000, "so " * 9]
    path = write_rows(tmp_path / "rows.jsonl", [dict(zip(columns, texts, strict=True)) | {"label": 0}])
    values = merged(base, {"data": {"train": path, "valid": path}})
    with pytest.raises(UserError, match="32 is too short for 1 of the 1 rows"):
        task_of(values).datasets()
    task = task_of(merged(values, {"data": {"too_long": "truncate"}}))
    batch = task.collate([task.datasets().valid[0]])
    theirs = transformers.AutoTokenizer.from_pretrained(base["model"]["path"])(*texts, truncation=True, max_length=32)
    assert [batch[name][0].tolist() for name in ("input_ids", "token_type_ids")] == [
        theirs.input_ids,
        theirs.token_type_ids,
    ]
    with pytest.raises(UserError, match="reads 64 tokens at most"):
        task_of(merged(values, {"data": {"seq_len": 66, "too_long": "truncate"}})).datasets()


def test_a_classifier_keeps_its_labels_if_they_fit_and_gets_a_new_head_if_not(tmp_path):
    values = values_for(tmp_path, tasks={"classify": {"labels": ["red", "none", "green", "blue"]}}, train={"steps": 1})
    fit(values)
    again = values | {"tasks": {}, "model": {"path": str(tmp_path / "run/model")}, "run_dir": str(tmp_path / "again")}
    fit(again)
    assert records(tmp_path / "again", "eval")[0]["loss"] == records(tmp_path / "run", "eval")[-1]["loss"]
    path = write_rows(tmp_path / "other.jsonl", [{"text": f"n{n}", "label": "xy"[n % 2]} for n in range(9)])
    fit(again, data={"train": path, "valid": path}, run_dir=str(tmp_path / "other"))
    assert Classifier.from_pretrained(tmp_path / "other/model").config.id2label == {0: "x", 1: "y"}


@pytest.mark.parametrize("model", [{}, {"lora": {"rank": 2}}], ids=["full", "lora"])
def test_an_output_may_be_renamed_but_not_take_the_label_of_another(tmp_path, capsys, model):
    values = values_for(tmp_path, model=model, tasks={"classify": {"labels": ["red", "green", "blue", "spare"]}})
    fit(values, stop_at=1)

    def resume(labels, start_from=None, **changes):
        recipe = Recipe.load(merged(values, {"tasks": {"classify": {"labels": labels}}, **changes}))
        EnvTrainer(recipe).fit(allow_change=["tasks.classify.labels"], start_from=start_from)

    swapped, message = ["green", "red", "blue", "spare"], "the label 'green' is output 1 in .* would be output 0 here"
    with pytest.raises(UserError, match=message):
        resume(swapped)
    with pytest.raises(UserError, match=message):
        resume(swapped, start_from=tmp_path / "run", run_dir=str(tmp_path / "branch"))
    assert main(["eval", str(tmp_path / "run"), f"tasks.classify.labels={json.dumps(swapped)}"]) == 2
    assert re.search(message, capsys.readouterr().err)
    resume(["red", "green", "blue", "pink"])
    assert Classifier.from_pretrained(tmp_path / "run" / ("merged" if model else "model")).config.id2label[3] == "pink"
    resume(["red", "green", "blue", "pink"])
    assert "was not applied" not in capsys.readouterr().out
    resume(["red", "green", "blue", "grey"])
    assert "The change of tasks.classify.labels was not applied" in capsys.readouterr().out


def test_sft_does_not_take_a_classifiers_rows_for_plain_text(tmp_path):
    values = values_for(tmp_path, task="sft", train={"steps": 1}) | {"model": {"config": TINY, "tokenizer": "bytes"}}
    with pytest.raises(UserError, match="task: the rows have `text` and a label; set it to classify"):
        fit(values)
    assert len(fit(values, data={"fields": {"text": "text"}})) == 1
