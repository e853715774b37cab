"""Makes lm-eval compute standard errors cheaply enough to do it during training."""

import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lm_eval.api import metrics

BOOTSTRAP_ITERS = 1000
"""The `bootstrap_iters` for lm-eval, whose default is 100,000. Means, such as accuracy, need no resampling."""

# scikit-learn's metrics are slower, so they get fewer resamples. BLEU, chrF and TER get no standard error, because
# every resample would score the whole corpus again while the other ranks wait.
_RESAMPLES = {
    **dict.fromkeys((metrics.perplexity, metrics.median, metrics.nanmean), BOOTSTRAP_ITERS),
    **dict.fromkeys((metrics.f1_score, metrics.matthews_corrcoef), 100),
}
_NOT_AVAILABLE = "N/A"  # lm-eval's own marker


@contextmanager
def bootstrap_in_this_process() -> Iterator[None]:
    """Replaces lm-eval's bootstrap, which forks a pool of processes and prints progress bars."""
    theirs, metrics.bootstrap_stderr = metrics.bootstrap_stderr, _bootstrap_stderr
    try:
        yield
    finally:
        metrics.bootstrap_stderr = theirs


def _bootstrap_stderr(aggregate: Callable[[Sequence[Any]], float], items: Sequence[Any], iters: int) -> float | str:
    """Draws the same resamples as lm-eval does when `bootstrap_iters` is at most 1,000."""
    if aggregate not in _RESAMPLES:
        return _NOT_AVAILABLE
    generator, count = random.Random(0), min(iters, _RESAMPLES[aggregate])
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # scikit-learn warns about each resample that lacks a class
            scores = [aggregate(generator.choices(items, k=len(items))) for _ in range(count)]
        return float(metrics.sample_stddev(scores))
    except OverflowError:  # an untrained model's perplexity can be too large to square
        return _NOT_AVAILABLE
