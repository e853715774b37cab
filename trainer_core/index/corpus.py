"""Runs an indexing job's stages, skipping what an earlier try has finished, and then writes the corpus's manifest."""

import json
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NoReturn

from filelock import FileLock, Timeout

from indexed_data.description import check_same_tokenizer
from indexed_data.digests import digest_of
from indexed_data.errors import DataError
from indexed_data.indexing.encoder import Encoder
from indexed_data.indexing.indexer import TOKENS_VERSION
from indexed_data.origins import lines_before
from indexed_data.read_options import ReadOptions
from indexed_data.streams import tell
from trainer_core.data.shards.manifest import FILE, UNFINISHED, CorpusManifest, read_manifest
from trainer_core.errors import UserError
from trainer_core.files import counted
from trainer_core.index import duplicates
from trainer_core.index.appending import entries_of, new_inputs, note_stamps
from trainer_core.index.executors import LocalExecutor, RayExecutor
from trainer_core.index.job import IndexJob, UnitResult
from trainer_core.index.planning import Input, Unit, plan_units
from trainer_core.index.rewriting import rewrite
from trainer_core.prefetch import for_each, in_threads
from trainer_core.stores import StorePath, client
from trainer_core.stores.bucket import BucketPath
from trainer_core.stores.lease import Lease, LiveRun

REMOVED = "removed.jsonl"
_MOST_SAMPLES, _MOST_UNITS = 20, 99_999


@dataclass(frozen=True)
class Request:
    output: StorePath
    encoder: Encoder
    options: ReadOptions
    curation: dict[str, Any]
    """The flags `dedup`, `filter` and `decontaminate`, as far as they were given."""
    skip_bad: bool
    shard_tokens: int
    append: bool
    workers: int
    ray: str | None
    share: tuple[int, int] | None
    """This job's number in an array of jobs, and the array's size."""


def index_corpus(request: Request, inputs: Sequence[Input]) -> tuple[CorpusManifest, CorpusManifest] | None:
    """Returns the corpus before and after this job, or None if other jobs of its array have yet to finish."""
    output = request.output
    earlier, version = read_manifest(output)
    base = _checked_base(request, earlier)
    given, inputs = len(inputs), new_inputs(output, base, inputs)
    if earlier and inputs and not request.append:
        _refuse_finished(output)
    if len(inputs) < given:
        tell(f"Skipping {counted(given - len(inputs), 'file')} that {output} holds already.")
    if not inputs:
        return base, base
    client.deadline = 600.0
    curator = request.encoder.curate
    marks = request.encoder.bos_id, request.encoder.eos_id, request.encoder.tokenizer.cache_key
    deciding = TOKENS_VERSION, marks, asdict(request.options), request.shard_tokens, curator and curator.digest
    settings, dedup = digest_of(deciding, request.skip_bad), request.curation.get("dedup")
    # Ray's workers run in other folders, so they need the whole path.
    job = IndexJob(
        output.resolve(),
        base,
        request.encoder,
        request.options,
        request.skip_bad,
        request.shard_tokens,
        dedup,
        settings,
    )
    units = plan_units(inputs, base.units, request.shard_tokens, request.options, request.encoder)
    if units[-1].number > _MOST_UNITS:
        raise UserError(f"this would write over {_MOST_UNITS:,} shards; raise --shard-tokens")
    executor = RayExecutor(job, request.ray) if request.ray else LocalExecutor(job, request.workers)
    with closing(executor), nullcontext() if request.share else _alone(output):
        place, count = request.share or (0, 1)
        if len(left := _untokenised(job, units[place::count], units)) < len(units[place::count]):
            tell(f"Continuing: {len(left):,} of {counted(len(units[place::count]), 'part')} of the input are left.")
        if stale := _stale(job, left):
            tell(f"note: {counted(len(stale), 'part')} will be done again, since the inputs or flags have changed")
        executor.tokenise(left)
        if request.share and (left := _untokenised(job, units, units)):
            _explain_waiting(job, left, count)
            return None
        with _alone(output, waits=True) if request.share else nullcontext():
            if (now := read_manifest(output))[1] != version:  # another job of the array has finished it
                return (base, now[0]) if request.share and now[0] else _refuse_second_job(output)
            results = _without_duplicates(job, units, executor) if dedup else _results(job, units, "tokenised")
            return base, _commit(job, inputs, units, [result for result in results if result], version)


def _checked_base(request: Request, earlier: CorpusManifest | None) -> CorpusManifest:
    output, tokenizer = request.output, request.encoder.tokenizer
    new = CorpusManifest(
        tokenizer_name=tokenizer.name,
        tokenizer_fingerprint=tokenizer.fingerprint,
        vocab_size=tokenizer.vocab_size,
        bos_id=request.encoder.bos_id,
        eos_id=request.encoder.eos_id,
        curation=request.curation,
        curation_digest=request.encoder.curate.digest if request.encoder.curate else "",
    )
    if earlier is None:
        if (beside := output.parent / f"{output.name}.idx").is_file():
            raise UserError(f"{output} would name both this folder and the dataset {beside}; choose another --output")
        if request.append and not request.share:
            tell(f"note: {output} holds no corpus to append to, so this job begins one")
        if output.is_file():
            raise UserError(f"{output} is a file; give --output a new folder")
        others = [name for name in output.names() if not name.startswith(".") and name != "lost+found"]
        if others and not (output / UNFINISHED).exists():
            raise UserError(
                f"{output} holds {others[0]!r}, but no corpus from `trainer index`; give --output a new folder"
            )
        return new
    if not request.append and not request.share:  # a late job of an array may find its work done
        _refuse_finished(output)
    check_same_tokenizer([(output, earlier.description()), ("the new input", new.description())])
    for flag in ("dedup", "filter", "decontaminate"):
        then, now = earlier.curation.get(flag), request.curation.get(flag)
        if bool(then) > bool(now) or (flag == "dedup" and then != now):
            if not then:
                raise UserError(f"{output} was made with no --{flag}; leave it out, or index into a new folder")
            how = " ".join(f"--{flag} {one}" for one in ([then] if isinstance(then, str) else then))
            raise UserError(f"{output} was made with {how}; append with that too, or index into a new folder")
    if request.encoder.curate and earlier.curation_digest != request.encoder.curate.digest:
        tell(f"note: the filters or benchmarks differ from those that {output} began with, and apply to new files only")
    if earlier.curation.get("dedup") and not (output / duplicates.SIGNATURES).exists():
        raise UserError(f"{output / duplicates.SIGNATURES} is gone, so copies cannot be found; index into a new folder")
    return earlier


def _results(job: IndexJob, units: Sequence[Unit], stage: str, key: str | None = None) -> list[UnitResult | None]:
    found = in_threads(lambda unit: job.recorded(f"{stage}-{unit.number:05d}", key or job.key_of(unit)), units)
    return [None if one is None else UnitResult(**one) for one in found]


def _untokenised(job: IndexJob, some: Sequence[Unit], units: Sequence[Unit]) -> list[Unit]:
    finals = _results(job, some, "final", job.key_of(*units)) if job.dedup else [None] * len(some)
    return [unit for unit, *done in zip(some, _results(job, some, "tokenised"), finals, strict=True) if not any(done)]


def _stale(job: IndexJob, left: Sequence[Unit]) -> list[Unit]:
    """Returns the units that are left although a job has recorded them, with other inputs or settings."""
    names = set(job.work.names())
    return [unit for unit in left if {f"{stage}-{unit.number:05d}.json" for stage in ("tokenised", "final")} & names]


def _explain_waiting(job: IndexJob, left: Sequence[Unit], count: int) -> None:
    def shares(units: Sequence[Unit]) -> str:
        found = sorted({(unit.number - job.earlier.units) % count for unit in units})
        return ", ".join(f"{share}/{count}" for share in found[:10]) + ", ..." * (len(found) > 10)

    tell(f"These shares are not done yet: {shares(left)}")
    if stale := _stale(job, left):
        tell(f"note: other files or flags were used for {shares(stale)}; run that again with this job's")


def _without_duplicates(
    job: IndexJob, units: Sequence[Unit], executor: LocalExecutor | RayExecutor
) -> list[UnitResult | None]:
    key, results = job.key_of(*units), dict(zip(units, _results(job, units, "tokenised"), strict=True))
    if job.recorded("clusters", key) is None:
        tell("Searching for duplicates.")
        filled = [unit for unit, result in results.items() if result and result.shards]
        bands = [band for band in range(duplicates.BANDS[str(job.dedup)]) if not job.recorded(f"band-{band:02d}", key)]
        executor.run([partial(duplicates.search_band, units=filled, band=band, key=key) for band in bands])
        executor.run([partial(duplicates.cluster, key=key)])
    having, finals = set(job.recorded("clusters", key)), _results(job, units, "final", key)
    left = [
        (unit, result) for (unit, result), final in zip(results.items(), finals, strict=True) if result and not final
    ]
    executor.run(
        [partial(rewrite, unit=unit, result=one, has_duplicates=unit.number in having, key=key) for unit, one in left]
    )
    return _results(job, units, "final", key)


def _commit(
    job: IndexJob, inputs: Sequence[Input], units: Sequence[Unit], results: Sequence[UnitResult], version: Any
) -> CorpusManifest:
    output, corpus, samples = job.output, job.earlier.model_copy(deep=True), dict[tuple[str, str], list[Any]]()
    for unit, result, before in zip(units, results, lines_before(one.line_span for one in results), strict=True):
        corpus.shards += (shard.model_copy(update={"lines_before": before}) for shard in result.shards)
        corpus.counts = dict(Counter(corpus.counts) + Counter(result.counts))
        for one in result.samples:
            place = {"file": unit.inputs[one["source"]].name, "line": one["line"] + (0 if one["source"] else before)}
            sample = {"stage": one["stage"], "reason": one["reason"], **place, "text": one["text"]}
            samples.setdefault((one["stage"], one["reason"]), []).append(sample)
    corpus.inputs += entries_of(inputs, units, results)
    corpus.units = units[-1].number + 1
    if samples:
        spread = (found[:: -(-len(found) // _MOST_SAMPLES)] for found in samples.values())
        lines = "".join(json.dumps(one, ensure_ascii=False) + "\n" for some in spread for one in some)
        kept = (output / REMOVED).read() if version and (output / REMOVED).is_file() else b""
        (output / REMOVED).put(kept + lines.encode())
    if not corpus.shards:
        advice = f"See why in {output / REMOVED}." if samples else "Check that --field names the one with the text."
        rows = ", ".join(f"{count:,} {name}" for name, count in corpus.counts.items()) or "no rows"
        raise DataError(f"No document is left of {inputs[0].name} or any other input ({rows}). {advice}")
    bad = [f"shard-{unit.number:05d}" for unit, one in zip(units, results, strict=True) if one.counts.get("bad")]
    wanted, first = {*bad, *(shard.name for shard in corpus.shards)}, f"shard-{job.earlier.units:05d}"
    stale = (name for name in output.names() if first <= name < "shard." and name.partition(".")[0] not in wanted)
    for_each(lambda name: (output / name).delete(), stale)  # from a try with other inputs or settings
    (output / FILE).put_if(corpus.model_dump_json(indent=1).encode(), version)
    note_stamps(output, inputs)
    job.work.delete()
    if isinstance(output, BucketPath):
        output.abort_uploads()
    return corpus


@contextmanager
def _alone(output: StorePath, waits: bool = False) -> Iterator[None]:
    lock: AbstractContextManager[Any] = Lease(output, uuid.uuid4().hex, 0).held(waits)
    with ExitStack() as held:
        try:
            if output.is_local:
                (output / UNFINISHED).path.mkdir(parents=True, exist_ok=True)
                lock = FileLock(output.path / ".lock", blocking=waits)
            held.enter_context(lock)
        except (Timeout, LiveRun):
            _refuse_second_job(output)
        except OSError as error:
            raise UserError(f"cannot write to {output}: {error.strerror}; choose another --output") from None
        yield


def _refuse_finished(output: StorePath) -> NoReturn:
    raise UserError(f"{output} holds a corpus already; add --append to add to it, or delete it to index it again")


def _refuse_second_job(output: StorePath) -> NoReturn:
    raise UserError(f"another job is writing {output}; wait for it, or choose another --output")
