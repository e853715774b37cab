"""How often a run reads each of its sources, over all its periods."""

from collections.abc import Iterator
from dataclasses import dataclass

from trainer_core.run.history import History
from trainer_core.run.plan import Plan


@dataclass
class Total:
    name: str
    path: str
    tokens: int
    """The tokens in one epoch of the source, at the time when it was last read."""
    epochs: float = 0.0
    tokens_read: float = 0.0


def totals_of(history: History, plan: Plan) -> tuple[list[Total], int]:
    """Returns each source's totals, and the step that they count from. That step is not 0 if a migrated period does not
    record its sources."""
    known = {period.data: period.sources for period in history.periods if period.sources}
    ends = [*(period.after for period in history.periods[1:]), plan.steps]
    by_key: dict[object, Total] = {}
    since = 0
    for period, end in zip(history.periods, ends, strict=True):
        rows = plan.rows_after(min(end, plan.steps)) - plan.rows_after(min(period.after, plan.steps))
        if (sources := period.sources or known.get(period.data)) is None and rows:
            by_key, since = {}, end
        for source in sources or ():
            keys = source["fingerprint"], (source["name"], source["path"])  # it may have been moved, or edited
            total = by_key.get(keys[0]) or by_key.get(keys[1]) or Total(source["name"], source["path"], 0)
            by_key |= dict.fromkeys(keys, total)
            epochs = rows * source["share"] / source["rows"]
            total.tokens = source["tokens"]
            total.epochs += epochs
            total.tokens_read += epochs * total.tokens
    return list({id(total): total for total in by_key.values()}.values()), since


def epoch_table(history: History, plan: Plan) -> Iterator[str]:
    """Yields a table of each source's share, tokens and epochs. A run on one source gets no table."""
    totals, since = totals_of(history, plan)
    if len(totals) < 2:
        return
    names = [one.name if sum(other.name == one.name for other in totals) == 1 else one.path for one in totals]
    width, read = max(map(len, ["source", *names])), sum(one.tokens_read for one in totals) or 1
    head = f"{'source':<{width}}  {'share':>7}  {'train tokens':>17}  {'epochs':>8}"
    yield f"{head}  (since step {since:,})" if since else head
    for name, one in zip(names, totals, strict=True):
        epochs = f"{one.epochs:.3g}" if one.epochs < 100 else f"{one.epochs:,.0f}"
        yield f"{name:<{width}}  {one.tokens_read / read:>7.2%}  {one.tokens:>17,}  {epochs:>8}"
