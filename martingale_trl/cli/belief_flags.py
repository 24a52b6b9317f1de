"""What `score`, `compare` and `report` share."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import Any

from martingale_trl.cli.flags import add_file_group, add_flags, from_flags
from martingale_trl.cli.output import show
from martingale_trl.data.file_format import BeliefFormat
from martingale_trl.errors import MartingaleError
from martingale_trl.reporting.rows import Rows, Values
from martingale_trl.reporting.sources import BeliefSource
from martingale_trl.reporting.tables import csv_table, latex_table, markdown_table


def add_belief_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--by",
        metavar="COLUMN",
        action="append",
        help="give results for each value of this column; repeat it for each combination of values",
    )
    add_flags(add_file_group(parser), BeliefFormat)


def sources_from(args: Namespace, paths: Sequence[str]) -> list[BeliefSource]:
    return [BeliefSource.of_file(path, args.split, from_flags(args, BeliefFormat)) for path in paths]


def add_table_format(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--table_format",
        choices=["csv", "markdown", "latex"],
        help="print only the main table, in this format",
    )


def show_table(args: Namespace, parts: Sequence[str], rows: Rows, values: Values, data: Any) -> None:
    """`parts` are for the terminal, `rows` for a document, `values` for CSV and `data` for JSON."""
    if args.table_format is None:
        show(args, "\n\n".join(filter(None, parts)), data)
    elif args.json:
        raise MartingaleError("--json and --table_format both say what to print. Give one of them.")
    elif args.table_format == "csv":
        show(args, csv_table(values), None)
    else:
        show(args, (markdown_table if args.table_format == "markdown" else latex_table)(rows), None)
