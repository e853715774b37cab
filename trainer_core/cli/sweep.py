"""`trainer sweep`: a grid of runs, with a table and one report."""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from indexed_data.streams import say
from trainer_core.cli.arguments import add_engine, env_override, target_and_overrides
from trainer_core.errors import RunError

if TYPE_CHECKING:
    from trainer_core.jobs.sweep import Sweep

SUMMARY = "Train or resume one run for each combination of the listed values, and compare the runs"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="RECIPE", help="the recipe, a YAML file")
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=A,B,C",
        help="a recipe key and the values to try, as in optimizer.lr=1e-3,3e-3. A key with one value applies to "
        "every run",
    )
    add_engine(parser)
    parser.add_argument(
        "--stop-after",
        metavar="DURATION",
        help="save and stop the whole sweep after this much time, as in 3h50m (default: no time limit)",
    )
    parser.add_argument(
        "--allow-change",
        action="append",
        default=[],
        metavar="KEY",
        help="resume although this recipe key has changed since the run was saved; repeat the flag for several keys",
    )


def run(args: argparse.Namespace) -> int:
    from trainer_core.jobs.sweep import Sweep
    from trainer_core.jobs.trainer import known_keys, time_to_stop
    from trainer_core.launch.topology import find_topology

    stop_time = time_to_stop(args.stop_after)
    recipe, words = target_and_overrides(args, env_override(args))
    sweep = Sweep(recipe, words, find_topology(args.nproc, 1, 0, None, 0), known_keys(args.allow_change))
    say(f"Checking {len(sweep.points)} points, for {sweep.folder}", flush=True)
    sweep.check()
    signal = sweep.run(stop_time)
    say("\n" + "\n".join(_table(sweep)))
    _write_report(sweep)
    statuses = {point.status for point in sweep.points}
    if statuses - {"finished", "diverged"}:
        say("Run the same command again to resume the points that have not finished.")
    if signal:
        return 128 + signal
    return int("failed" in statuses or statuses == {"diverged"})


def _table(sweep: Sweep) -> Iterator[str]:
    """Yields the lines of the results table. Finished points come first, sorted by their model's validation loss."""
    ranked, reason = [], sweep.why_not_ranked()
    for point in sweep.points:
        train, valid = point.last_records()[0], point.model_record()
        losses = [None if point.status == "diverged" else record.get("loss") for record in (train, valid)]
        score = losses[1] if point.status == "finished" and losses[1] is not None else math.inf
        figures = [f"{train.get('step', 0):,}", *("-" if loss is None else f"{loss:.4f}" for loss in losses)]
        ranked.append((score, point, [*point.values.values(), *figures, point.status]))
    if not reason:
        ranked.sort(key=lambda row: row[0])
    rows = [[*sweep.keys, "step", "loss", "valid loss", "status"], *(cells for _, _, cells in ranked)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for cells in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)).rstrip()
    score, best, _ = ranked[0]
    if reason:
        yield f"\nNot ranked: {reason}."
    elif score < math.inf:
        yield f"\nLowest validation loss: {best.label}, in {best.job.folder}"


def _write_report(sweep: Sweep) -> None:
    from trainer_core.cli.report_page.page import report_page
    from trainer_core.run.run_folder import RunFolder

    if started := [point.job.folder for point in sweep.points if RunFolder(point.job.folder).state() is not None]:
        path = sweep.folder / "report.html"
        try:
            path.put(report_page(started).encode())
        except OSError as error:
            raise RunError(f"cannot write {path}: {error.strerror}; make room, and run the sweep again") from None
        say(f"Wrote {path}")
