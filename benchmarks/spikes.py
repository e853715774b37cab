"""The small recipe on a clean corpus, and on one with a poisoned stretch, with and without `train.spikes`."""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np

from indexed_data import build_train_valid_test_datasets
from indexed_data.prefix import files_of
from trainer_core import EnvTrainer, Recipe
from trainer_core.cli import main as trainer
from trainer_core.recipe.values import expand_path
from trainer_core.storage.records import read_records

RECIPE = Path(__file__).parents[1] / "recipes/llama_pretrain.yaml"


def poison(clean: Path, poisoned: Path, recipe: Recipe, steps: range, byte_values: int) -> None:
    """Rows are shuffled, so the poison goes wherever those steps will read."""
    data, batch = recipe.data, recipe.train.global_batch
    rows = build_train_valid_test_datasets(clean, data.split, [recipe.train.steps * batch], data.seq_len, recipe.seed)[
        0
    ]
    tokens, random = np.array(whole := rows.dataset.tokens), np.random.default_rng(0)
    for row in range((steps.start - 1) * batch, (steps.stop - 1) * batch):
        for piece in rows.pieces(row):
            start = (piece.ctypes.data - whole.ctypes.data) // whole.itemsize
            tokens[start : start + len(piece)] = random.integers(byte_values, size=len(piece))
    tokens.tofile(files_of(poisoned).bin)
    shutil.copy(files_of(clean).idx, files_of(poisoned).idx)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs=2, default=[321, 327], metavar=("FIRST", "LAST"))
    parser.add_argument("--noise", action="store_true", help="random bytes, in place of zeros")
    args = parser.parse_args()
    first, last = args.steps
    with tempfile.TemporaryDirectory() as scratch:
        clean, poisoned = Path(scratch, "clean"), Path(scratch, "poisoned")
        keys = ["train.precision=fp32", "checkpoint.every=50", "log.every=1", "observers={console: false}"]
        recipe = Recipe.load(RECIPE, keys)
        trainer(["index", expand_path(recipe.data.train), "--output", str(clean), "--tokenizer", "bytes"])
        poison(clean, poisoned, recipe, range(first, last + 1), 256 if args.noise else 1)
        print("| Corpus | `train.spikes` | Steps skipped | Validation loss | Over the clean run |\n" + "|---" * 5 + "|")
        losses = []
        for number, (corpus, guarded) in enumerate([(clean, False), (poisoned, False), (poisoned, True)]):
            own = [f"data.train={corpus}", f"train.spikes={guarded}", f"run_dir={scratch}/{number}"]
            records = list(read_records(EnvTrainer(Recipe.load(RECIPE, [*keys, *own])).fit().folder))
            losses.append(records[-1]["loss"])
            cells = corpus.name, "on" if guarded else "off", sum(record.get("skipped", 0) for record in records)
            print(
                f"| {' | '.join(map(str, cells))} | {losses[-1]:.4f} | {losses[-1] / losses[0] - 1:.1%} |", flush=True
            )


if __name__ == "__main__":
    main()
