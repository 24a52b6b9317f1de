"""`martingale compare BEFORE AFTER...`"""

from argparse import ArgumentParser, Namespace

from martingale_trl.cli.belief_flags import add_belief_flags, add_table_format, show_table, sources_from
from martingale_trl.reporting import rows
from martingale_trl.reporting.sources import check_distinct
from martingale_trl.reporting.tables import CORRECTED_NOTE, align, comparison_table
from martingale_trl.stats.compare import Comparison, compare_beliefs


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("before", metavar="BEFORE", help="the baseline's file of beliefs")
    parser.add_argument(
        "after",
        metavar="AFTER",
        nargs="+",
        help="a file of beliefs on the same questions; several, with --by, give a table of transfer",
    )
    parser.add_argument("--seed", type=int, default=0, help="the bootstrap's seed (default: %(default)s)")
    add_table_format(parser)
    add_belief_flags(parser)


def run(args: Namespace) -> None:
    check_distinct(args.after)
    (baseline, *others), by = sources_from(args, [args.before, *args.after]), args.by or ()
    before = baseline.table(by)
    comparisons = {
        source.name: compare_beliefs(before, source.table(by), seed=args.seed, n_comparisons=len(others))
        for source in others
    }
    if len(others) > 1:
        return _show_several(args, comparisons)
    [comparison] = comparisons.values()
    table = rows.bias_change_rows(" / ".join(by), comparison.groups) if by else rows.change_rows(comparison)
    show_table(
        args, [comparison_table(comparison)], table, rows.change_values(comparison), comparison.to_dict()
    )


def _show_several(args: Namespace, comparisons: dict[str, Comparison]) -> None:
    tables = [
        rows.bias_change_rows("After", comparisons),
        *([rows.transfer_rows(comparisons)] if args.by else []),
    ]
    values = [{"run": name} | row for name, each in comparisons.items() for row in rows.change_values(each)]
    data = {name: each.to_dict() for name, each in comparisons.items()}
    show_table(args, [*map(align, tables), CORRECTED_NOTE], tables[-1], values, data)
