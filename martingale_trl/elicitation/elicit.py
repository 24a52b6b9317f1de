"""From questions to records, and from traces to beliefs. Nothing here needs a file."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import islice

from martingale_trl.backends.backend import Backend
from martingale_trl.backends.call_log import Caller, CallLog
from martingale_trl.data.columns import plain_name
from martingale_trl.data.fingerprints import as_first_released, fingerprint
from martingale_trl.data.probability import parse_probability
from martingale_trl.data.records import PASSAGE_COLUMNS, READER_KEY, Question, Record
from martingale_trl.data.trace_text import reply_start
from martingale_trl.elicitation.prompts import PromptTemplate, template_fields
from martingale_trl.elicitation.readouts import (
    Excerpt,
    Readout,
    Trace,
    Unreadable,
    build_readout,
    with_yes_for,
)
from martingale_trl.elicitation.settings import MeasureSettings
from martingale_trl.errors import MartingaleError

logger = logging.getLogger(__name__)


# Kept in a record's `measurement`, so that a second reading can take the same text and another reader.
_PRIOR_END, _SECOND_ERROR = "prior_end", "second_prior_error"


def elicit(
    questions: Sequence[Question],
    policy: Backend,
    settings: MeasureSettings,
    *,
    judge: Backend | None = None,
    log: CallLog | None = None,
    shows_progress: bool = True,
) -> list[Record]:
    """Sample each question and read the beliefs. A failed row is a record too, with its `error`.

    Every measurement goes through here. With a `log`, each answer is stored as it arrives, and no stored
    call is made again.
    """
    readout = build_readout(settings.reading, judge, policy)
    template = readout.template(settings.prompt)
    _check_questions(questions)
    sampler = Caller()
    if log:
        wording = {"template": template.user, "system": template.system, "readout": readout.name}
        own = {} if readout.reads_stored_traces else readout.identity()
        sampler = log.caller("policy", policy.identity() | asdict(settings.sampling) | wording | own)
    sampler = replace(sampler, shows_progress=shows_progress)
    if readout.reads_stored_traces:
        _warn_of_unseen_evidence(questions, template, readout)
        reader = reader_caller(readout, log)  # Before any sampling, since it may refuse.
        traces = readout.sample(questions, policy, settings, sampler)
        records = read_beliefs(traces, readout, replace(reader, shows_progress=shows_progress))
    else:
        records = readout.sample(questions, policy, settings, sampler)
    prompt = fingerprint([template.user, template.system])
    for record in records:
        record.measurement["prompt"] = prompt
    return records


def reader_caller(readout: Readout, log: CallLog | None) -> Caller:
    return (
        log.caller("judge", {"readout": readout.name, **readout.identity()}) if log else Caller(role="judge")
    )


def read_beliefs(records: Sequence[Record], readout: Readout, caller: Caller | None = None) -> list[Record]:
    """The same rows with new beliefs. A row with no trace keeps the error that it came with."""
    caller = caller or reader_caller(readout, None)
    excerpts = [_excerpts(record, readout) for record in records]
    asked = [excerpt for row in excerpts if isinstance(row, list) for excerpt in row]
    readings = iter(readout.read(asked, replace(caller, rows=len(records))))
    reader = _reader_fingerprint(readout)
    foreign = [r for r in records if r.completion and r.error and not r.readout]
    if doubtful := Counter(r.drop_cause for r in foreign if r.error != "unreadable belief"):
        logger.warning(
            f"Traces that came with an error are read as whole. Check that they are: {dict(doubtful)}"
        )
    read = []
    for record, row in zip(records, excerpts, strict=True):
        how = {
            k: v for k, v in record.measurement.items() if k not in (_PRIOR_END, READER_KEY, _SECOND_ERROR)
        }
        if isinstance(row, list):
            how |= {_PRIOR_END: row[0].end, READER_KEY: reader}
        results = list(islice(readings, len(row))) if isinstance(row, list) else [row]
        error = next((result.error for result in results if isinstance(result, Unreadable)), None)
        read.append(
            replace(
                record,
                beliefs=None if error else [r for r in results if not isinstance(r, Unreadable)],
                error=error,
                readout=readout.name,
                stated_probability=_stated_probability(record),
                second_prior=None,
                prior_mean=None,
                prior_variance=None,
                posterior_mean=None,
                number_mass=None,
                measurement=how,
            )
        )
    return read


def read_second_priors(records: Sequence[Record], readout: Readout, caller: Caller) -> list[Record]:
    """The same rows with `second_prior`, read from exactly the text that gave the first reading.

    Any later word would carry part of the update, and bias the corrected slope.
    """
    reader = _reader_fingerprint(readout)
    priors = {}
    for index, record in enumerate(records):
        if record.drop_cause is not None:
            continue
        if record.completion is None or record.measurement.get(_PRIOR_END) is None:
            raise MartingaleError(
                f"row {record.id!r} does not say where its prior was read: run `martingale reread` first"
            )
        if record.measurement.get(READER_KEY) == reader:
            raise MartingaleError(
                f"row {record.id!r} was read by this same reader, which would only repeat itself: "
                "take the second prior from another judge model or another kind of read-out"
            )
        priors[index] = Excerpt(Trace.of(record), int(record.measurement[_PRIOR_END]))
    read = list(records)
    for index, second in zip(priors, readout.read(list(priors.values()), caller), strict=True):
        how = {name: value for name, value in read[index].measurement.items() if name != _SECOND_ERROR}
        if isinstance(second, Unreadable):
            how[_SECOND_ERROR] = second.error
        value = None if isinstance(second, Unreadable) else second
        read[index] = replace(read[index], second_prior=value, measurement=how)
    errors = Counter(
        read[i].measurement[_SECOND_ERROR].partition(":")[0] for i in priors if read[i].second_prior is None
    )
    if errors:
        logger.warning(f"{errors.total()} of {len(priors)} readable rows got no second prior: {dict(errors)}")
    return read


def _check_questions(questions: Sequence[Question]) -> None:
    if not questions:
        raise MartingaleError("there are no questions to sample: check the file and any filter on it")
    [(question_id, count)] = Counter(question.id for question in questions).most_common(1)
    if count > 1:
        raise MartingaleError(f"{count} questions have the id {question_id!r}: give each its own")


def _warn_of_unseen_evidence(
    questions: Sequence[Question], template: PromptTemplate, readout: Readout
) -> None:
    columns = {plain_name(name) for question in questions for name, cell in question.metadata.items() if cell}
    unseen = columns - set(map(plain_name, template_fields(template.user)))
    if unseen & set(map(plain_name, PASSAGE_COLUMNS)):
        logger.warning(
            f"The model is not shown the questions' evidence: {readout.name} has no moment between the "
            "prior and the reasoning. Use the guided read-out."
        )


def _excerpts(record: Record, readout: Readout) -> list[Excerpt] | Unreadable:
    if record.completion is None:
        return Unreadable(record.error or "no trace")
    if not record.completion.strip():
        return Unreadable("empty trace")
    trace = Trace.of(record)
    cuts = readout.cuts(trace)
    return cuts if isinstance(cuts, Unreadable) else [Excerpt(trace, end) for end in cuts]


def _reader_fingerprint(readout: Readout) -> str:
    # Another token limit does not make another reader.
    identity = {name: value for name, value in readout.identity().items() if name != "max_new_tokens"}
    return fingerprint(as_first_released(identity))


def _stated_probability(record: Record) -> float | None:
    if record.completion is None or record.finish_reason == "length":
        return None
    if record.sampled_spans is not None or record.swapped:  # Its last number may be about the other option.
        return record.stated_probability
    start = reply_start(record.completion)
    if start is None:
        return None
    return parse_probability(with_yes_for(Trace.of(record).options[0], record.completion[start:]))
