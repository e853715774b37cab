"""`trainer report` writes the charts and scores of one or several runs to one HTML file."""

import argparse
from pathlib import Path

from indexed_data.streams import say
from trainer_core.errors import UserError
from trainer_core.files import write_whole
from trainer_core.stores import store_path

SUMMARY = "Chart one or several runs in an HTML file that opens offline"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="+",
        type=Path,
        metavar="RUN_DIR",
        help="run folders, finished or still running; give several to compare them",
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("report.html"),
        metavar="FILE",
        help="the HTML file to write (default: report.html)",
    )


def run(args: argparse.Namespace) -> int:
    from trainer_core.cli.report_page.page import report_page

    if args.output.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--output {args.output} does not end in .html; use a name such as report.html")
    runs = list(map(store_path, args.runs))
    # `runs/*` also matches files, such as MLflow's store.
    page = report_page([path for path in runs if not path.is_file()] or runs)
    try:
        args.output.parent.mkdir(parents=True, exist_ok=True)
        write_whole(args.output, page)
    except OSError as error:
        raise UserError(f"cannot write {args.output}: {error.strerror}; choose another --output") from None
    say(f"Wrote {args.output}. Open it in a browser.")
    return 0
