"""Measuring into a file of records, with a call log beside it, so that a job run again resumes."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from martingale_trl.backends.backend import Backend
from martingale_trl.backends.call_log import Caller, CallLog, first_settings
from martingale_trl.data.record_files import read_records, write_records
from martingale_trl.data.records import (
    CHAT_BRANCHES,
    GUIDED_BRANCHES,
    Question,
    Record,
    count_drops,
    describe_drops,
)
from martingale_trl.elicitation.elicit import elicit, read_beliefs, read_second_priors, reader_caller
from martingale_trl.elicitation.readouts import Readout, ReadoutSettings, Trace
from martingale_trl.elicitation.readouts.self_report import SelfReport
from martingale_trl.elicitation.settings import MeasureSettings
from martingale_trl.elicitation.thinking import find_thinking
from martingale_trl.errors import MartingaleError

logger = logging.getLogger(__name__)

Output = str | os.PathLike[str]


def rollout(
    questions: Sequence[Question],
    policy: Backend,
    settings: MeasureSettings,
    output: Output,
    *,
    judge: Backend | None = None,
    stops_at_outage: bool = False,
) -> list[Record]:
    """`elicit`, with its answers in `OUTPUT.calls`. If no row is readable, it raises after writing them."""
    with _call_log(output, stops_at_outage) as log:
        path = Path(output).expanduser()
        stored = read_records(path) if path.exists() and path.stat().st_size else []
        asked = {(question.id, question.text) for question in questions}
        _refuse_to_lose([r for r in stored if (r.question_id, r.metadata.get("question")) not in asked], path)
        records = elicit(questions, policy, settings, judge=judge, log=log)
        made = {record.id: record for record in records}
        _refuse_to_lose([record for record in stored if not _is_kept(record, made.get(record.id))], path)
        return _write(records, output)


def first_defaults(output: Output, policy: Backend) -> dict[str, Any] | None:
    """If release 0.1.0 or 0.2.0 began this job, the defaults that it had. It resumes under those."""
    stored = first_settings(f"{Path(output).expanduser()}.calls")
    if stored is None or stored.format_version > 1:
        return None
    logger.info(
        f"An earlier release began {output}, so its defaults apply. For today's, choose another output."
    )
    began = stored.settings
    defaults = {"readout": began["readout"], "top_p": 0.95, "max_new_tokens": 2500}
    if began["readout"] == "guided":
        defaults["branches"] = GUIDED_BRANCHES
    if began.get("brief") and not began["two_turn"]:
        reading = ReadoutSettings(thinking=began["thinking"])
        thinking = find_thinking(policy, Caller(), given=reading.thinking_marks or reading.thinking)
        defaults["max_new_tokens"] = 48 if thinking and not thinking.marks else 2500
    return defaults


def _is_kept(old: Record, new: Record | None) -> bool:
    """A failed row may be mended, and an outcome added. Edited passages or options make another row."""
    if new is None:
        return False
    return old.drop_cause is not None or (old.prompt, old.completion) == (new.prompt, new.completion)


def _refuse_to_lose(rows: Sequence[Record], path: Path) -> None:
    if rows:
        raise MartingaleError(
            f"{path} holds {len(rows):,} rows that this measurement would not write again, such as "
            f"{rows[0].id!r}. Choose another output, or delete that file: finished calls are kept beside it."
        )


def reread(records: Sequence[Record], output: Output, *, readout: Readout) -> list[Record]:
    """Read stored traces again, sampling none of them. It resumes and fails as `rollout` does."""
    records = _without_chats(records)
    _check_traces(records, readout)
    with _call_log(output) as log:
        _refuse_to_replace_rollout(log, output)
        return _write(read_beliefs(records, readout, reader_caller(readout, log)), output)


def add_second_prior(records: Sequence[Record], output: Output, *, readout: Readout) -> list[Record]:
    """Keep the beliefs, and store another reader's view of each prior, for the noise-corrected slope."""
    _check_traces(records, readout)
    with _call_log(output) as log:
        _refuse_to_replace_rollout(log, output)
        caller = log.caller("second prior", readout.identity())
        read = _write(read_second_priors(records, readout, caller), output)
    if all(record.second_prior is None for record in read):
        raise MartingaleError(
            f"{output}: no row got a second prior. See second_prior_error, and try another reader."
        )
    return read


def require_readable(records: Sequence[Record], output: Output | None = None) -> None:
    if any(record.beliefs for record in records):
        return
    drops = count_drops(records)
    if drops.most_common(1)[0][0] == "judge cut off":
        advice = "Raise --judge_max_new_tokens, and give `martingale reread` the traces and a new output."
    else:
        advice = "Change the model, the prompt, max_new_tokens or the read-out."
    kept = f"{output} keeps each trace and its error." if output else "With output_dir, the traces are kept."
    first = next(record.error for record in records)
    raise MartingaleError(f"no row is readable: {describe_drops(drops)}. The first: {first}. {kept} {advice}")


def _refuse_to_replace_rollout(log: CallLog, output: Output) -> None:
    if "policy" in log.roles:
        raise MartingaleError(f"{output} is the output of a rollout: write the new readings to another file")


def _without_chats(records: Sequence[Record]) -> list[Record]:
    """A chat's beliefs lie in several turns, while a reader is given only the last reply."""
    traces = [record for record in records if record.branch not in CHAT_BRANCHES]
    if records and not traces:
        raise MartingaleError(
            "every row is a chat, which cannot be read again: give rows of the branch `own`, or free traces"
        )
    if left_out := len(records) - len(traces):
        logger.warning(f"{left_out:,} chat rows are left out, since only a single turn can be read again.")
    return traces


def _check_traces(records: Sequence[Record], readout: Readout) -> None:
    if not readout.reads_stored_traces:
        raise MartingaleError(
            f"{readout.name} writes the turn, and cannot read a stored one: use `martingale measure`"
        )
    traced = [record for record in records if record.completion is not None]
    if not traced:
        raise MartingaleError("no row has a trace to read: give records with a `completion`")
    for record in traced:
        if not (isinstance(readout, SelfReport) or Trace.of(record).question):
            raise MartingaleError(f"row {record.id!r} has a trace but no question: add its `prompt`")
        if record.swapped and record.sampled_spans is None:
            raise MartingaleError(
                f"row {record.id!r} gives a bare P about the second option, which a reader would take for "
                "the first: leave out the rows with `swapped`, or measure with --no_swap_options"
            )


def _call_log(output: Output, stops_at_outage: bool = False) -> CallLog:
    path = Path(output).expanduser()
    log = CallLog(f"{path}.calls", stops_at_outage=stops_at_outage)
    if path.is_dir():
        raise MartingaleError(f"{path} is a folder: name a file, such as {path / 'records.jsonl'}")
    if path.suffix != ".jsonl":
        raise MartingaleError(f"{path}: records are JSON Lines, so give a name that ends in .jsonl")
    if path.exists() and path.stat().st_size and not log.path.exists():
        raise MartingaleError(f"{path} exists, and is no job to resume: delete it or choose another output")
    return log


def _write(records: list[Record], output: Output) -> list[Record]:
    write_records(output, records)
    require_readable(records, output)
    return records
