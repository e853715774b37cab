"""Sorts the curves of all runs into charts under headings, and picks out the scores for the summary."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer_core.cli.report_page import metrics
from trainer_core.cli.report_page.curves import MOST_POINTS, Curve, Records, by_split, column, number_fields
from trainer_core.cli.report_page.held_out import HeldOutSet
from trainer_core.cli.report_page.metrics import Metric

_POINTS_AMONG_MANY = 120
_STDERR = re.compile(r"_stderr(?=$|[,/])")
_LOSS_ORDER = ("train", "valid", "valid/", "test")


class Charts:
    """Collects the charts and scores of the runs, which are identified by their place on the command line."""

    def __init__(self) -> None:
        self._charts: dict[tuple[str, str], dict[str, Any]] = {}
        self._scores: dict[tuple[str, bool], dict[int, Any]] = {}

    def add_run(self, run: int, records: Records, sets: Sequence[HeldOutSet]) -> None:
        self._add_losses(run, records, sets)
        trained = {field.partition("/")[0] for field in number_fields(records.train)}
        for held_out in (None, *sets):
            self._add_metrics(run, records, held_out, trained)
        for split, rows in by_split(records.benchmarks).items():
            self._add_benchmark(run, records, split.removeprefix("benchmark/"), rows)

    def groups(self) -> list[dict[str, Any]]:
        order = [*(("loss", split) for split in _LOSS_ORDER), *(("metric", key) for key in metrics.KNOWN)]

        def place(key: tuple[str, str]) -> int:
            key = ("loss", key[0]) if key[0] in _LOSS_ORDER else key
            return order.index(key) if key in order else len(order)

        charts = [self._charts[key] for key in sorted(self._charts, key=place)]
        return [
            {"title": group, "is_folded": group in metrics.FOLDED_GROUPS, "charts": own}
            for group in metrics.GROUPS
            if (own := [chart for chart in charts if chart["group"] == group])
        ]

    def scores(self) -> list[dict[str, Any]]:
        """`is_detail` marks the score of a task inside a benchmark group that has scores of its own."""
        return [{"title": title, "is_detail": flag, "runs": runs} for (title, flag), runs in self._scores.items()]

    def _add_losses(self, run: int, records: Records, sets: Sequence[HeldOutSet]) -> None:
        about = "The loss on each step's batch, before the update."
        if "reward" in number_fields(records.train):
            about += " In reinforcement learning it says little about progress, so watch the reward."
        chart = self._chart(("train", ""), Metric(metrics.LOSSES, "Training loss", about), "loss", is_large=True)
        _add_line(chart, run, "", records.curve(records.train, training_losses(records), MOST_POINTS))
        for one in sets:
            title, losses = one.titled("loss"), column(one.rows, "loss")
            if one.split == "test":
                self._add_score(title, run, one.rows, losses)
                if len(losses) < 2:  # the test set is usually scored once, which makes no curve
                    continue
            is_reward = "reward" in number_fields(one.rows) and np.array_equal(losses, -column(one.rows, "reward"))
            about = f"{'The negative of the mean reward' if is_reward else 'The loss'} on {one.source}."
            key = "".join(one.split.partition("/")[:2]), title
            chart = self._chart(key, Metric(metrics.LOSSES, title, about), "loss", is_large=one.split == "valid")
            _add_line(chart, run, "", records.curve(one.rows, losses, MOST_POINTS))

    def _add_metrics(self, run: int, records: Records, held_out: HeldOutSet | None, trained: set[str]) -> None:
        """A metric's training, validation and test values share one chart."""
        rows = held_out.rows if held_out else records.train
        fields = [field for field in number_fields(rows) if field != "loss" and field not in metrics.NOT_CHARTED]
        described = {field: metrics.described(field, field.partition("/")[0] in trained) for field in fields}
        lines = Counter(key for key, _ in described.values())
        for field, (key, metric) in described.items():
            values, part = column(rows, field) * metric.scale, field.partition("/")[2]
            if field == "tokens_per_s":  # a step that is skipped in advance takes no time
                values = np.where(np.isin(column(rows, "step"), records.skipped_steps), np.nan, values)
            chart = self._chart(("metric", key), metric, f"{key}*" if key.endswith("/") else key)
            points = records.curve(rows, values, MOST_POINTS if lines[key] < 4 else _POINTS_AMONG_MANY)
            _add_line(chart, run, part, points, held_out.name if held_out else "training")
            if held_out and metric.is_score and not part and "/" not in held_out.split:
                name = metric.title.lower() if key in metrics.KNOWN else metric.title
                self._add_score(held_out.titled(name), run, rows, values)

    def _add_benchmark(self, run: int, records: Records, benchmark: str, rows: Any) -> None:
        numbers = [field for field in number_fields(rows) if field != "step"]
        stderr_fields = {_STDERR.sub("", field, count=1): field for field in numbers if _STDERR.search(field)}
        stderr_fields = {field: error for field, error in stderr_fields.items() if field in numbers}
        fields = [field for field in numbers if field not in stderr_fields.values()]
        lines = Counter(field.partition("/")[0] for field in fields)
        for field in fields:
            name, _, task = field.partition("/")
            values = column(rows, field)
            errors = column(rows, stderr_fields[field]) if field in stderr_fields else None
            metric = Metric(metrics.EVALUATION, metrics.benchmark_title(benchmark, name), "A score from lm-eval.")
            chart = self._chart((f"benchmark/{benchmark}", name), metric, name)
            if errors is not None:
                chart["about"] = "A score from lm-eval. Error bars show ± one standard error."
            points = records.curve(rows, values, MOST_POINTS if lines[name] < 4 else _POINTS_AMONG_MANY, errors)
            _add_line(chart, run, task, points)
            is_detail = bool(task) and any("/" not in other for other in fields)
            title = metrics.benchmark_title(f"{benchmark} / {task}" if task else benchmark, name)
            self._add_score(title, run, rows, values, errors, is_detail)

    def _chart(self, key: tuple[str, str], metric: Metric, field: str, is_large: bool = False) -> dict[str, Any]:
        shown = {name: getattr(metric, name) for name in ("group", "title", "about", "unit", "from_zero")}
        return self._charts.setdefault(key, shown | {"field": field, "is_large": is_large, "lines": []})

    def _add_score(
        self,
        title: str,
        run: int,
        rows: Any,
        values: np.ndarray,
        errors: np.ndarray | None = None,
        is_detail: bool = False,
    ) -> None:
        if found := first_and_last(rows, values, errors):
            self._scores.setdefault((title, is_detail), {})[run] = found


def first_and_last(rows: Any, values: np.ndarray, errors: np.ndarray | None = None) -> list[dict[str, Any]]:
    """Returns the first and last finite value, or only one if they are the same record."""
    finite = np.flatnonzero(np.isfinite(values))
    return [reading(rows, values, place, errors) for place in dict.fromkeys([*finite[:1], *finite[-1:]])]


def reading(rows: Any, values: np.ndarray, place: int, errors: np.ndarray | None = None) -> dict[str, Any]:
    value = float(values[place]) if np.isfinite(values[place]) else None
    error = {"stderr": float(errors[place])} if errors is not None and np.isfinite(errors[place]) else {}
    return {"step": int(column(rows, "step")[place]), "value": value, **error}


def _add_line(chart: dict[str, Any], run: int, part: str, points: Curve, split: str = "") -> None:
    if points:
        chart["lines"].append({"run": run, "part": part, "split": split, "points": points})


def training_losses(records: Records) -> np.ndarray:
    losses = column(records.train, "loss")
    # A policy-gradient loss is 0 but for rounding, and an axis would magnify that noise into a trend.
    return np.zeros_like(losses) if np.all(np.abs(losses) < 1e-6) else losses
