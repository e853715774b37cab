"""Muon, and optimizers by group, against plain loops on whole tensors."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.core.test_exact import DROPPING, TOUR, assert_a_tour_equals_one_rank
from tests.finetuning.support import Job
from tests.harness.layouts import LAYOUTS, layout_keys
from tests.harness.runs import ROOT, TINY, Tiny
from trainer_core import Recipe, UserError
from trainer_core.cli import main
from trainer_core.conformance.reference import ChainedOptimizer, ReferenceMuon
from trainer_core.estimate.planner import Planner
from trainer_core.model.weights.shards import Shard
from trainer_core.model.weights.slices import Box
from trainer_core.optim import owners
from trainer_core.optim.matrices import hidden_parameters, matrices
from trainer_core.plugins.backend import Layout
from trainer_core.plugins.registry import Registry
from trainer_core.run.schedule import Schedule
from trainer_core.startup.setup import Setup

RANKS = {"hybrid": 4, "ddp+tp": 4, "fsdp+tp": 4, "tp": 2}


class ByRows(torch.optim.Optimizer):
    """Needs whole tensors and their names, and keeps a counter in its group and a state of another shape."""

    def __init__(self, params, lr, boost=1.0):
        super().__init__(params, {"lr": lr, "boost": boost, "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for name, p in zip(group["param_names"], group["params"], strict=True):
                squares = self.state[p].setdefault("rows", p.new_zeros(len(p), 1)).add_(p.grad.square().mean(1, True))
                rate = group["lr"] * (group["boost"] if "v_proj" in name else 1) * group["count"] ** 0.5
                p.sub_(p.grad / (squares + 1e-8).sqrt(), alpha=rate)


MIXED = {
    "name": "muon",
    "groups": [
        {"match": ["k_proj", "v_proj"], "optimizer": f"{__name__}:ByRows", "args": {"boost": 3}, "weight_decay": 0},
        {"match": "input_layernorm", "optimizer": "sgd", "args": {"momentum": 0.9}, "lr": 0.1},
        {"match": "layers.0.mlp", "lr": "50%"},
        {"match": "embed_tokens", "optimizer": "adamw", "args": {"betas": [0.8, 0.9]}},
    ],
}


def _taker(model):
    left = dict(model.named_parameters())
    return lambda *parts: [(name, left.pop(name)) for name in list(left) if any(part in name for part in parts)]


def _adamw(named):
    groups = [{"params": [p], "weight_decay": 0.1 if p.ndim > 1 else 0.0} for _, p in named]
    return torch.optim.AdamW(groups, 2e-3, (0.9, 0.95))


def plain_mixed(model):
    take = _taker(model)
    return ChainedOptimizer(
        ByRows(take("k_proj", "v_proj"), 2e-3, boost=3),
        torch.optim.SGD(take("input_layernorm"), 0.1, 0.9),
        ReferenceMuon(take("layers.0.mlp"), 1e-3, 0.1),
        torch.optim.AdamW(take("embed_tokens"), 2e-3, (0.8, 0.9), weight_decay=0.1),
        ReferenceMuon(take("_proj"), 2e-3, 0.1),
        _adamw(take("")),
    )


def torch_muon(model):
    take = _taker(model)
    return ChainedOptimizer(
        torch.optim.Muon(take("_proj"), 2e-3, 0.1, adjust_lr_fn="match_rms_adamw"), _adamw(take(""))
    )


def toured(tiny, layouts, every):
    for number, layout in enumerate(layouts, 1):
        found = tiny.fit(RANKS.get(layout, 2 + number % 2), stop_at=number * every, **layout_keys(layout))
    return found


@pytest.mark.parametrize(
    "tour",
    [
        ("deepspeed1", "bmtrain3", "tp", "deepspeed3", "ddp"),
        pytest.param(tuple(LAYOUTS), marks=pytest.mark.exhaustive),
    ],
)
def test_an_optimizer_for_each_group_through_the_layouts(tmp_path, tour):
    tiny = Tiny(tmp_path, optimizer=MIXED, train={"steps": 2 * len(tour)})
    tiny.assert_equals(tiny.plain(plain_mixed), toured(tiny, tour, 2))


def _distance(tiny, plain):
    """From the plain loop's hidden matrices, as a share of how far those have moved."""
    ours, theirs, first = (
        torch.cat([p.detach().flatten() for name, p in model.named_parameters() if "_proj" in name])
        for model in (tiny.finished_model(), plain.model, tiny.finished_model(tiny.folder / "start"))
    )
    return ((ours - theirs).norm() / (theirs - first).norm()).item()


@pytest.mark.parametrize("layout", [None, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in LAYOUTS)])
def test_bf16_iterations_follow_torch(tmp_path, layout):
    tiny = Tiny(tmp_path, optimizer={"name": "muon", "args": {"precision": "bf16"}})
    if layout:
        tiny.fit(RANKS.get(layout, 2), stop_at=14, **layout_keys(layout))
    found, plain = tiny.fit(), tiny.plain(torch_muon)
    assert [record["loss"] for record in found] == pytest.approx(plain.losses, abs=2e-4, rel=0)
    assert _distance(tiny, plain) < 0.03


@pytest.mark.exhaustive
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_torch(tmp_path, precision):
    tour = ("fsdp", "bmtrain3", "deepspeed2", "tp", "bmtrain2-offload", "deepspeed3-offload", "ddp")
    tiny = Tiny(tmp_path, optimizer={"name": "muon"}, train={"precision": precision, "steps": 21})
    tiny.assert_equals(tiny.plain(torch_muon), toured(tiny, tour, 3), precision)


@pytest.mark.parametrize(
    ("tour", "precision"),
    [
        (TOUR[:2], "bf16"),
        *(pytest.param(TOUR, precision, marks=pytest.mark.exhaustive) for precision in ("fp32", "fp16")),
    ],
)
def test_an_exact_run_stays_exact(tmp_path, tour, precision):
    groups = [rule for rule in MIXED["groups"] if rule.get("optimizer") != "sgd"]
    optimizer = MIXED | {"groups": [*groups, {"match": "o_proj", "optimizer": "adafactor"}]}
    tiny = Tiny(tmp_path, DROPPING, optimizer=optimizer)
    assert_a_tour_equals_one_rank(tiny, tour, 3, train={"precision": precision})


SMALL_ROUNDS = """
from trainer_core.optim import owners
owners.ROUND_SIZE, owners.MOST_COPIES = 1, 2
"""


@pytest.mark.exhaustive
def test_many_rounds_several_teams_and_sub_groups(tmp_path):
    (tmp_path / "small_rounds.py").write_text(SMALL_ROUNDS + "import trainer_core\n@trainer_core.hookimpl\n"
                                              "def trainer_run_started(run): pass\n")  # fmt: skip
    tiny = Tiny(tmp_path, optimizer=MIXED, train={"steps": 6}, plugins=[str(tmp_path / "small_rounds.py")])
    sub_groups = {"zero_stage": 3, "config": {"zero_optimization": {"sub_group_size": 300}}}
    with pytest.MonkeyPatch.context() as patch:  # the plugin is also loaded here
        for name in ("ROUND_SIZE", "MOST_COPIES"):
            patch.setattr(owners, name, getattr(owners, name))
        tiny.fit(4, stop_at=2)
        tiny.fit(2, stop_at=4, env="deepspeed", backends={"deepspeed": sub_groups})
        found = tiny.fit(6, **layout_keys("tp"))
    tiny.assert_equals(tiny.plain(plain_mixed), found)


@pytest.mark.exhaustive
def test_a_backend_that_knows_nothing_of_owners(tmp_path):
    plugins = [str(ROOT / "backends/example/envtrainer_zero_redundancy.py")]
    groups = [rule for rule in MIXED["groups"] if "ByRows" not in rule.get("optimizer", "")]
    keys = {"optimizer": MIXED | {"groups": [*groups, {"match": "o_proj", "optimizer": "torch.optim.RMSprop"}]}}
    tiny = Tiny(tmp_path, train={"steps": 6}, plugins=plugins, **keys)
    tiny.fit(2, stop_at=3, env="zero-redundancy")
    moved, alone = tiny.fit(2, env="bmtrain"), tiny.fit(run_dir=str(tmp_path / "alone"))
    assert [record["loss"] for record in moved] == pytest.approx([record["loss"] for record in alone], abs=1e-5, rel=0)


@pytest.mark.parametrize(("ranks", "cut", "teams"), [(4, True, 1), (4, False, 1), (16, False, 2)])
def test_each_matrix_has_one_owner_and_the_owners_are_spread(ranks, cut, teams):
    def regions(rank):
        return [Box((rank * 8, 0), (8, 16)) if cut else Box.whole((32, 16))] * 24

    everyones = [[(box.offsets, box.sizes) for box in regions(rank)] for rank in range(ranks)]
    owned = []
    for rank in range(ranks):
        shards = [Shard(str(number), (32, 16), box, torch.empty(0)) for number, box in enumerate(regions(rank))]
        owned.append(owners.Owners(shards, SimpleNamespace(rank=rank, gather=lambda _: everyones)).names)
    assert {len(names) for names in owned} == {24 * teams // ranks}
    assert sorted(int(name) for names in owned for name in names) == sorted([*range(24)] * teams)


def _recipe(config=TINY, **changes):
    model = {"tokenizer": "bytes", "config": config} | changes.pop("model", {})
    values = {"task": "pretrain", "device": "cpu", "model": model, "data": {"train": "-"}, "train": {"steps": 20}}
    return Recipe.load(values | changes)


def _setup(recipe, plugins=()):
    return Setup(recipe, Registry((), plugins), Layout("cpu", "fp32", 2, 2), continued=False)


def test_embeddings_heads_and_output_layers_are_not_hidden():
    reward = _setup(_recipe(task="reward", optimizer={"name": "muon"}))
    assert reward.optimizers.describe() == f"adamw for {257 * 32 + 5 * 32 + 32:,} weights, muon for 15,360 weights"
    own = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 5), nn.Linear(5, 9))
    assert matrices(own, {}) & hidden_parameters(own, [], ["1"]) == {own[2].weight}


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (
            {"name": "muon", "args": {"momentun": 0.9}},
            "optimizer.args.momentun: .*did you mean optimizer.args.momentum",
        ),
        ({"name": "moun"}, "did you mean muon"),
        ({"name": "torch.optim.Muon"}, "optimizer.name: .*a tensor of 1 dimension: .*optimizer.groups"),
        ({"groups": [{"match": "norm", "optimizer": "muon"}]}, "optimizer.groups.0.optimizer: muon is for hidden"),
        ({"groups": [{"match": "mlp", "optimizer": "sdg"}]}, "optimizer.groups.0.optimizer: .*did you mean sgd"),
        ({"groups": [{"match": "mlp", "optimizer": "sgd", "args": {"x": 1}}]}, "optimizer.groups.0.args: sgd cannot"),
        ({"groups": [{"match": "mlp", "optimizer": "sgd", "args": {"lr": 1}}]}, "groups.0.args.lr: .*the group's lr"),
        ({"groups": [{"match": "mlp", "args": {"momentum": 0.9}}]}, "optimizer.groups.0: args needs the group"),
    ],
)
def test_bad_optimizers_are_refused_by_key(optimizer, message):
    with pytest.raises(UserError, match=message):
        _setup(_recipe(optimizer=optimizer))


@pytest.mark.parametrize("layout", ["fsdp", "tp", "bmtrain3", "deepspeed1"])
def test_an_optimizer_that_couples_tensors_is_refused_where_they_are_cut(layout):
    groups = [{"match": "mlp", "optimizer": "tests.core.test_nothing_lost:GrowingSteps"}]
    with pytest.raises(UserError, match=r"optimizer.groups.0.optimizer: .*all tensors on one rank.*--env pytorch"):
        _setup(_recipe(optimizer={"groups": groups}, **layout_keys(layout)))


def test_a_backend_that_declares_the_limit_still_refuses(monkeypatch):
    monkeypatch.setattr("trainer_backends.bmtrain.BMTrain.limits", lambda _: {"whole_tensor_optimizers": "it cannot"})
    with pytest.raises(UserError, match=r"optimizer.name: it cannot; .*--env deepspeed"):
        _setup(_recipe(optimizer={"name": "muon"}, env="bmtrain"))


def test_another_optimizer_for_a_group_starts_from_zero(tmp_path, capsys):
    tiny = Tiny(tmp_path, optimizer={"name": "muon"})
    tiny.fit(stop_at=1)
    tiny.fit(stop_at=2, allow_change=["optimizer"], optimizer={"args": {"ns_steps": 6}})
    assert "starts from zero" not in capsys.readouterr().out
    groups = [{"match": "mlp", "optimizer": "adamw"}]
    assert len(tiny.fit(stop_at=3, allow_change=["optimizer"], optimizer={"groups": groups})) == 3
    assert "starts from zero" in capsys.readouterr().out


def test_the_plan_counts_one_moment_for_hidden_matrices(tmp_path):
    tiny, layout = Tiny(tmp_path), Layout("cpu", "fp32", 2, 2)
    adamw, muon = (Planner(tiny.recipe(optimizer={"name": name}), Registry(), layout) for name in ("adamw", "muon"))
    assert adamw.setup.checkpoint_bytes - muon.setup.checkpoint_bytes == pytest.approx(4 * 15_360, abs=200)
    assert [(one.env, one.options) for one in muon.variants(0)] == [(one.env, one.options) for one in adamw.variants(0)]


@pytest.mark.parametrize("shape", ["linear", "cosine", "1-sqrt"])
def test_the_shapes_of_wsd_are_those_of_transformers(shape):
    from transformers import get_wsd_schedule

    section = {"name": "wsd", "warmup": 4, "decay": 10, "min_lr": "10%", "decay_shape": shape}
    ours = Schedule(_recipe(schedule=section, optimizer={"lr": 1.0}), 20, 1.0)
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], 1.0)
    [theirs] = get_wsd_schedule(optimizer, 4, 10, 20, decay_type=shape, min_lr_ratio=0.1).lr_lambdas
    assert [ours.rate(step) for step in range(4, 21)] == pytest.approx([theirs(step) for step in range(4, 21)])


@pytest.mark.exhaustive
def test_lora_with_muon_across_engines(tmp_path):
    job = Job(tmp_path, "sft", TINY, model={"lora": {}}, optimizer={"name": "muon"}, train={"steps": 6})
    job.fit(2, stop_at=3, **layout_keys("deepspeed3"))
    moved, alone = job.fit(2, **layout_keys("fsdp")), job.fit(run_dir=str(tmp_path / "alone"))
    assert [record["loss"] for record in moved] == pytest.approx([record["loss"] for record in alone], abs=1e-5, rel=0)
    assert main(["verify", str(tmp_path / "alone/recipe.yaml"), "--steps=3", "--env=bmtrain"]) == 0
