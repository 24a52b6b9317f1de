"""`martingale score` and `compare`: files of beliefs to tables."""

from argparse import ArgumentParser, Namespace
from typing import Any

from martingale_trl.cli.belief_flags import add_belief_flags, add_table_format, show_table, sources_from
from martingale_trl.cli.flags import Command
from martingale_trl.reporting import rows
from martingale_trl.reporting.sources import BeliefSource, SideBySide, check_distinct
from martingale_trl.reporting.tables import CORRECTED_NOTE, align, comparison_table, score_table
from martingale_trl.stats.compare import Comparison, compare_beliefs
from martingale_trl.stats.score import Score, score_records


def _add_score_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "files",
        metavar="FILE",
        nargs="+",
        help="a folder that `measure` wrote, or a file of beliefs, or several",
    )
    add_belief_flags(parser)
    add_table_format(parser)
    parser.add_argument(
        "--no_clustered",
        dest="clustered",
        action="store_false",
        help="the paper's plain t-test: take all pairs as independent, instead of clustering by question",
    )
    parser.add_argument(
        "--effect_size", metavar="X", type=float, help="say how many questions would show a true value of X"
    )


def _score(args: Namespace) -> None:
    sources = sources_from(args, args.files)
    if len(sources) > 1 or args.by:
        _show_scores(args, SideBySide.of(sources, args.by or (), clustered=args.clustered))
    else:
        _show_score(args, *sources)


def _show_score(args: Namespace, source: BeliefSource) -> None:
    score = score_records(source.read(), clustered=args.clustered)
    parts = [score_table({"score": score}), align(rows.bin_rows(score)), score.finding, _power(args, score)]
    values = rows.score_values(["run"], {(source.name,): score})
    show_table(args, parts, rows.score_rows({"score": score}), values, _data(args, score))


def _show_scores(args: Namespace, several: SideBySide) -> None:
    columns, scores = several.columns, several.scores
    table, drops = rows.group_rows(columns, scores), rows.group_drop_rows(columns, scores)
    parts = [align(table), align(drops) if drops[1:] else ""]
    if args.effect_size is not None:
        parts.append(
            "\n".join(f"{' / '.join(key)!r}: {_power(args, score)}" for key, score in scores.items())
        )
    data: dict[str, Any] = {}
    for (*outer, last), score in scores.items():
        if not (args.by and last == rows.ALL):  # The keys are the column's values, and nothing else.
            level = data
            for part in outer:
                level = level.setdefault(part, {})
            level[last] = _data(args, score)
    show_table(args, parts, table, rows.score_values(columns, scores), data)


def _power(args: Namespace, score: Score) -> str:
    return rows.power_sentence(score, rows.EFFECT_SIZE if args.effect_size is None else args.effect_size)


def _data(args: Namespace, score: Score) -> dict[str, Any]:
    needed = (
        {} if args.effect_size is None else {"questions_needed": score.questions_needed(args.effect_size)}
    )
    return score.to_dict() | needed


def _add_compare_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "before", metavar="BEFORE", help="a folder that `measure` wrote, or a file of beliefs"
    )
    parser.add_argument(
        "after",
        metavar="AFTER",
        nargs="+",
        help="another, on the same questions; several, with --by, give a table of transfer",
    )
    add_belief_flags(parser)
    add_table_format(parser)
    parser.add_argument("--seed", type=int, default=0, help="the bootstrap's seed (default: %(default)s)")


def _compare(args: Namespace) -> None:
    check_distinct(args.after)
    (baseline, *others), by = sources_from(args, [args.before, *args.after]), args.by or ()
    before = baseline.table(by)
    comparisons = {
        source.name: compare_beliefs(before, source.table(by), seed=args.seed, n_comparisons=len(others))
        for source in others
    }
    if len(others) > 1:
        return _show_comparisons(args, comparisons)
    [comparison] = comparisons.values()
    table = rows.bias_change_rows(" / ".join(by), comparison.groups) if by else rows.change_rows(comparison)
    show_table(
        args, [comparison_table(comparison)], table, rows.change_values(comparison), comparison.to_dict()
    )


def _show_comparisons(args: Namespace, comparisons: dict[str, Comparison]) -> None:
    tables = [
        rows.bias_change_rows("After", comparisons),
        *([rows.transfer_rows(comparisons)] if args.by else []),
    ]
    values = [{"run": name} | row for name, each in comparisons.items() for row in rows.change_values(each)]
    data = {name: each.to_dict() for name, each in comparisons.items()}
    show_table(args, [*map(align, tables), CORRECTED_NOTE], tables[-1], values, data)


SCORE = Command(_add_score_flags, _score)
COMPARE = Command(_add_compare_flags, _compare)
