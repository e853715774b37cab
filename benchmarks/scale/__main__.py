"""Plays rank 0 of a large job on torch's fake process group, with the real code and full-size shapes.

    python -m benchmarks.scale traffic    # the bytes that a step sends, counted, beside the estimate of `trainer plan`
    python -m benchmarks.scale host       # the seconds that fresh weights, a step's overhead and a save take

Nothing is sent, and the model's arithmetic is left out. Rank 0 has the most to do: it draws the largest tensor, and
writes the manifest.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks.scale.host import host_costs
from benchmarks.scale.jobs import Layout
from benchmarks.scale.traffic import counted_and_planned


def alone(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:  # each has its own process group
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("traffic", "host"))
    parser.add_argument("--model", choices=("7B", "30B"), action="append")
    parser.add_argument("--ranks", type=int, action="append")
    args = parser.parse_args()
    for model in args.model or ("7B", "30B"):
        for ranks in args.ranks or ((256,) if args.what == "traffic" else (256, 4096)):
            if args.what == "host":
                layout = Layout(model, ranks, 8 if model == "30B" else 1)
                print(f"{layout}: " + ", ".join(f"{name} {one:.3g}" for name, one in alone(host_costs, layout).items()))
                continue
            for layout in (Layout(model, ranks, ways) for ways in ((1, 8, 16) if model == "30B" else (1,))):
                counted, planned = alone(counted_and_planned, layout)
                print(
                    f"{layout}: counted {sum(counted) / 1e9:.1f} GB, {counted[1] / 1e9:.1f} of them between nodes; "
                    f"planned {sum(planned) / 1e9:.1f} GB and {planned[1] / 1e9:.1f}"
                )


if __name__ == "__main__":
    main()
