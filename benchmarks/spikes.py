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
from trainer_core.run.records import read_records

RECIPE = Path(__file__).parents[1] / "recipes/llama_pretrain.yaml"


def poison(clean: Path, poisoned: Path, recipe: Recipe, steps: range) -> None:
    """Rows are shuffled, so the poison goes wherever those steps will read."""
    data, batch = recipe.data, recipe.train.global_batch
    rows = build_train_valid_test_datasets(clean, data.split, [recipe.train.steps * batch], data.seq_len, recipe.seed)[
        0
    ]
    tokens, random = np.array(whole := rows.dataset.tokens), np.random.default_rng(0)
    for row in range((steps.start - 1) * batch, (steps.stop - 1) * batch):
        for piece in rows.pieces(row):
            start = (piece.ctypes.data - whole.ctypes.data) // whole.itemsize
            tokens[start : start + len(piece)] = random.integers(256, size=len(piece))
    tokens.tofile(files_of(poisoned).bin)
    shutil.copy(files_of(clean).idx, files_of(poisoned).idx)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "starts", type=int, nargs="*", default=[101, 361], metavar="STEP", help="where a stretch begins"
    )
    parser.add_argument("--length", type=int, default=16, help="of the stretch, in steps")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        clean = Path(scratch, "clean")
        keys = ["train.precision=fp32", "checkpoint.every=50", "log.every=1", "observers={console: false}"]
        recipe = Recipe.load(RECIPE, keys := [*keys, "optimizer.lr=2e-3"])
        trainer(["index", expand_path(recipe.data.train), "--output", str(clean), "--tokenizer", "bytes"])

        def trained(corpus: Path, guarded: bool) -> tuple[float, int]:
            own = [f"data.train={corpus}", f"train.spikes={guarded}", f"run_dir={corpus}-{guarded}"]
            records = list(read_records(EnvTrainer(Recipe.load(RECIPE, [*keys, *own])).fit().folder))
            return records[-1]["loss"], sum(record.get("skipped", 0) for record in records)

        best, skipped = trained(clean, True)
        print("| Random bytes in steps | `train.spikes` | Steps skipped | Validation loss | Over the clean run |")
        print("|---" * 5 + f"|\n| none | on | {skipped} | {best:.4f} | |")
        for start in args.starts:
            poison(clean, poisoned := Path(scratch, str(start)), recipe, steps := range(start, start + args.length))
            for guarded in (False, True):
                loss, skipped = trained(poisoned, guarded)
                cells = f"{start} to {steps[-1]}", "on" if guarded else "off", skipped, f"{loss:.4f}"
                print(f"| {' | '.join(map(str, cells))} | {loss / best - 1:.1%} |", flush=True)


if __name__ == "__main__":
    main()
