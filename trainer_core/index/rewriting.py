"""Copies a unit's shards into the corpus without its duplicates. Nothing is read or tokenised again."""

from collections import Counter

import numpy as np

from indexed_data.dataset import IndexedDataset
from indexed_data.origins import ORIGIN
from indexed_data.prefix import files_of
from trainer_core.index.duplicates import duplicates_of
from trainer_core.index.job import IndexJob, UnitResult, local_copies
from trainer_core.index.planning import Unit
from trainer_core.index.units import OVERFLOW, SAMPLES, shard_prefix
from trainer_core.index.writer import ShardWriter

_AT_ONCE, _SAMPLE_TOKENS = 4096, 400


def rewrite(job: IndexJob, unit: Unit, result: UnitResult, has_duplicates: bool, key: str) -> None:
    removed = duplicates_of(job, unit) if has_duplicates else np.empty((0, 2), np.uint32)
    counts, samples, first, writer = Counter(result.counts), list(result.samples), 0, None
    with job.writing(job.output) as folder:
        for shard in result.shards:
            files = [job.work / file.name for file in files_of(folder / shard.name) if ".bad-rows" not in file.name]
            with local_copies(files) as copies:
                dataset, keeps = IndexedDataset(copies / shard.name), np.ones(shard.documents, bool)
                origins = np.fromfile(files_of(dataset.prefix).origins, ORIGIN)
            assert dataset.description is not None
            for document, is_exact in removed[(first <= removed[:, 0]) & (removed[:, 0] < first + len(keeps))].tolist():
                keeps[document - first], stage = False, "exact copies" if is_exact else "near copies"
                counts[stage] += 1
                if counts[stage] <= SAMPLES:
                    source, line = origins[document - first].tolist()
                    text = job.encoder.tokenizer.decode(dataset[document - first][:_SAMPLE_TOKENS].tolist())
                    samples.append({"stage": stage, "reason": "", "source": source, "line": line, "text": text})
            writer = writer or ShardWriter(
                folder / shard_prefix(unit), dataset.description, OVERFLOW * job.shard_tokens
            )
            for start in range(0, len(keeps), _AT_ONCE):
                some = slice(start, start + _AT_ONCE)
                lengths, offset = dataset.lengths[some], dataset.tokens_in(range(start))
                (tokens,) = dataset.verified([dataset.span(offset, offset + int(lengths.sum()))])
                writer.add(tokens[np.repeat(keeps[some], lengths)], lengths[keeps[some]], origins[some][keeps[some]])
            first += len(keeps)
        if writer:
            writer.finish()
        if counts["bad"]:
            name = f"{shard_prefix(unit)}.bad-rows.jsonl"
            (folder / name).write_bytes((job.work / name).read())
    final = result.model_copy(update={"shards": writer.shards if writer else [], "counts": counts, "samples": samples})
    job.record(f"final-{unit.number:05d}", key, final.model_dump())
    # The disk need not hold two copies. The unit's record goes first, in case the job is run again with other inputs.
    (job.work / f"tokenised-{unit.number:05d}.json").delete()
    for file in (file for shard in result.shards for file in files_of(folder / shard.name)):
        (job.work / file.name).delete()
