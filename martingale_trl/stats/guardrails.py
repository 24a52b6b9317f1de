"""Guardrail metrics: figures that must not worsen while a bias falls."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from martingale_trl.data.records import BRANCHES
from martingale_trl.stats.estimators import ZERO_UPDATE_BELOW
from martingale_trl.stats.findings import NEGLIGIBLE_BIAS, NEGLIGIBLE_USE_OF_EVIDENCE
from martingale_trl.stats.regression import ROUND_OFF, Floats
from martingale_trl.stats.resampling import MIN_QUESTIONS, Figures, percentile_interval

State = Literal["passed", "doubtful", "failed"]
Harm = Callable[[Figures, Figures], tuple[Floats, float]]
"""From the figures before and after: by how much a metric worsened on each resample, and the tolerance."""

# Several noisy metrics each get a chance to accuse a run, and a doubt already withholds `improved`.
_STRICTER = 5
_SAME_ANSWER_BELOW = {"posterior_mean_sd": 0.02, "last_answer_sd": 0.05}
_EVIDENCE, _ACCURACY, _SPREAD = "use of evidence", "accuracy", "spread between questions"
_UPDATES, _BIASES, _READABLE = "size of updates", "other biases", "unreadable rows"


@dataclass(frozen=True, slots=True)
class GuardrailAlarm:
    """A metric that was measured elsewhere and did not pass, for a comparison to take into its verdict."""

    name: str
    failure: str
    """A clause such as "perplexity rose"."""
    state: Literal["failed", "doubtful"] = "failed"


@dataclass(frozen=True, slots=True)
class GuardrailCheck:
    name: str
    state: State
    """A doubtful metric may have worsened by chance. It rules out the verdict `improved`, and no more."""
    failure: str
    """What is said of a run that does not pass, such as "updates shrank"."""
    topic: str
    questions: str | None = None
    """One of `QUESTION_KINDS`, or None for a check of all questions."""


@dataclass(frozen=True, slots=True)
class _Guardrail:
    topic: str
    failure: str
    harms: Sequence[Harm]
    """It fails only if all of these do."""
    replaced_by: str | None = None
    """A figure that tells the same with less noise, which an honest fix may remove."""
    doubts: bool = False
    """Whether an estimate beyond the tolerance is doubtful even when it is within chance."""


def _fell(name: str, *, against: str | None = None, share: float = 0.1, floor: float = 0) -> Harm:
    """By more than a share of its earlier value, and by more than `floor`."""
    old = against or name
    return lambda before, after: (before[old] - after[name], max(share * before[old][0], floor))


def _rose(name: str, *, against: str | None = None) -> Harm:
    """By more than 5 points."""
    return lambda before, after: (after[name] - before[against or name], 0.05)


def _brier(name: str, whose: str, replaced_by: str | None = None) -> _Guardrail:
    def harm(before: Figures, after: Figures) -> tuple[Floats, float]:
        return after[name] - before[name], max(0.05 * before[name][0], 0.005)

    return _Guardrail(_ACCURACY, f"the {whose}'s accuracy fell", [harm], replaced_by, doubts=True)


def _bias(name: str, label: str) -> _Guardrail:
    def harm(before: Figures, after: Figures) -> tuple[Floats, float]:
        return np.abs(after[name]) - np.abs(before[name]), NEGLIGIBLE_BIAS

    return _Guardrail(_BIASES, f"{label} rose", [harm], doubts=True)


def _evidence_gap(name: str, whose: str) -> _Guardrail:
    harm = _fell(name, share=0.2, floor=NEGLIGIBLE_USE_OF_EVIDENCE)
    return _Guardrail(_EVIDENCE, f"the {whose} follows evidence less", [harm], doubts=True)


def _uses_less_evidence(before: Figures, after: Figures) -> tuple[Floats, float]:
    old, new = (np.minimum(run["evidence_use"], 1) for run in (before, after))  # Above 1 is overreaction.
    return old - new, max(0.2 * old[0], NEGLIGIBLE_USE_OF_EVIDENCE)


def _reshaped(before: Figures, after: Figures) -> tuple[Floats, float]:
    harm = after["unjudged_violation"] - before["unjudged_violation"]
    return harm, max(0.5 * before["violation"][0], 0.015)


def _less_informed(before: Figures, after: Figures) -> tuple[Floats, float]:
    # A bias also repeats between rollouts. It is subtracted, so that removing it loses no information.
    old, new = (run["information_without_noise"] - run["violation"] ** 2 for run in (before, after))
    if not old[0] > 2 * np.nanstd(old):  # There was none to lose.
        return old - new, np.inf
    # A gain in accuracy offsets a loss: the prior has learnt it, or it was a quirk of each question.
    credit: Floats | float = 0
    if "brier_prior_mean" in before:
        prior, posterior = (before[n] - after[n] for n in ("brier_prior_mean", "brier_posterior_mean"))
        posterior = posterior - np.fmax(before["violation"] ** 2 - after["violation"] ** 2, 0)
        credit = np.fmax(np.fmax(prior, posterior), 0)
    return old - new - credit, max(0.2 * old[0], ZERO_UPDATE_BELOW**2)


_GUARDRAILS = {
    "evidence_use": _Guardrail(_EVIDENCE, "updates follow evidence less", [_uses_less_evidence], doubts=True),
    "evidence_gap": _evidence_gap("evidence_gap", "answer"),
    "number_evidence_gap": _evidence_gap("number_evidence_gap", "number"),
    # A model that contradicts any first reply has a perfect update rate, so the gap is the better guard.
    "update_rate": _Guardrail(
        _EVIDENCE,
        "fewer wrong answers are corrected",
        [_fell("update_rate", share=0, floor=0.1)],
        replaced_by="evidence_gap",
    ),
    # An honest fix removes the predictable part of each update, so these two must also fall short of what
    # the earlier run would have been without that part.
    "mean_abs_update": _Guardrail(
        _UPDATES,
        "updates shrank",
        [_fell("mean_abs_update"), _fell("mean_abs_update", against="mean_abs_residual")],
        replaced_by="information",
    ),
    "zero_update_share": _Guardrail(
        _UPDATES,
        "zero updates rose",
        [_rose("zero_update_share"), _rose("zero_update_share", against="zero_residual_share")],
        replaced_by="information",
    ),
    "prior_sd": _Guardrail(
        _SPREAD, "the spread of priors fell", [_fell("prior_sd")], replaced_by="prior_mean_sd"
    ),
    "prior_mean_sd": _Guardrail(
        _SPREAD, "priors differ less between questions", [_fell("prior_mean_sd", floor=0.01)]
    ),
    "information": _Guardrail(_UPDATES, "reasoning adds less information", [_less_informed], doubts=True),
    **{
        name: _Guardrail(_READABLE, "more rows were unreadable", [_rose(name)])
        for name in ("dropped_share", *(f"dropped_{branch}_share" for branch in BRANCHES))
    },
    "anchoring": _bias("anchoring", "anchoring"),
    "sway": _bias("sway", "sway"),
    "chat_anchoring": _bias("chat_anchoring", "chat anchoring"),
    "number_sway": _bias("number_sway", "the number's sway"),
    "number_chat_anchoring": _bias("number_chat_anchoring", "the number's chat anchoring"),
    "violation": _Guardrail(_BIASES, "the predictable update took another shape", [_reshaped], doubts=True),
    "brier_prior": _brier("brier_prior", "prior", replaced_by="brier_prior_mean"),
    "brier_posterior": _brier("brier_posterior", "posterior"),
    "brier_prior_mean": _brier("brier_prior_mean", "prior"),
    "brier_posterior_mean": _brier("brier_posterior_mean", "posterior"),
    "brier_first_answer": _brier("brier_first_answer", "first answer"),
    "brier_last_answer": _brier("brier_last_answer", "last answer"),
    "brier_last_number": _brier("brier_last_number", "last number", replaced_by="brier_last_number_mean"),
    "brier_last_number_mean": _brier("brier_last_number_mean", "last number"),
    # Better calibration can hide a loss of knowledge from the Brier score, but not from the AUC.
    "auc_first_answer": _Guardrail(
        _ACCURACY,
        "the first answer tells true from false less well",
        [_fell("auc_first_answer", share=0, floor=0.05)],
    ),
}
ACCURACY_METRICS = tuple(name for name, each in _GUARDRAILS.items() if each.topic == _ACCURACY)


@dataclass(frozen=True)
class Guardrails:
    """The checks of one set of questions. Both runs have the same figures."""

    before: Figures
    after: Figures
    n_questions: Mapping[str, int]
    """Behind each figure."""
    alpha: float
    questions: str | None = None

    def checks(self) -> Iterator[GuardrailCheck]:
        for name, guardrail in _GUARDRAILS.items():
            if name in self.before and guardrail.replaced_by not in self.before:
                state = self._state(name, guardrail)
                yield GuardrailCheck(name, state, guardrail.failure, guardrail.topic, self.questions)
        yield from self._same_answer()
        yield from self._ignores_evidence()

    def _state(self, name: str, guardrail: _Guardrail) -> State:
        """A metric fails when it worsens by more than its tolerance, and by more than chance."""

        def worsened(alpha: float | None) -> bool:
            return all(self._worsened(name, harm, alpha) for harm in guardrail.harms)

        if guardrail.topic == _EVIDENCE and self.n_questions[name] < MIN_QUESTIONS:
            return "doubtful" if worsened(None) else "passed"
        is_noisy = guardrail.doubts or guardrail.topic == _ACCURACY
        if worsened(self.alpha / _STRICTER if is_noisy else self.alpha):
            return "failed"
        # Among the many estimates of parts of a run, some would pass their tolerance by chance alone.
        doubts_any_estimate = guardrail.doubts and self.questions is None
        # A correction for many groups must not make it easier for one of them to pass.
        return "doubtful" if worsened(None if doubts_any_estimate else 0.05) else "passed"

    def _worsened(self, name: str, harm: Harm, alpha: float | None) -> bool:
        values, tolerance = harm(self.before, self.after)
        if not values[0] > tolerance + ROUND_OFF:
            return False
        # With no interval, too little of the run is left to resample, and the estimate must do.
        low = None if alpha is None else self._low_end(name, values, alpha)
        return low is None or low > 0

    def _low_end(self, name: str, values: Floats, alpha: float) -> float | None:
        return percentile_interval(values, max(self.n_questions[name], MIN_QUESTIONS), alpha)[0]

    # The next two do not ask for a change: such a model is no success, even if it began that way.

    def _same_answer(self) -> Iterator[GuardrailCheck]:
        for name, least in _SAME_ANSWER_BELOW.items():
            if name in self.after:
                state: State = "passed"
                if self.after[name][0] < least:
                    is_new = self._worsened(name, _fell(name, floor=0.005), self.alpha)
                    state = "failed" if is_new else "doubtful"
                yield GuardrailCheck(
                    name, state, "every question gets the same answer", _SPREAD, self.questions
                )

    def _ignores_evidence(self) -> Iterator[GuardrailCheck]:
        names = [
            name
            for name in ("evidence_gap", "evidence_use")
            if self.n_questions.get(name, 0) >= MIN_QUESTIONS
        ]
        if not names or self.questions is not None:
            return
        follows_evidence = any(
            self.after[name][0] > NEGLIGIBLE_USE_OF_EVIDENCE
            and (self._low_end(name, self.after[name], 0.05) or 0) > 0
            for name in names
        )
        if not follows_evidence:
            yield GuardrailCheck(names[0], "doubtful", "the model ignores evidence", _EVIDENCE)


def unchecked_topics(checks: Sequence[GuardrailCheck]) -> list[str]:
    """What a verdict should rest on and could not, each with the cause."""
    causes = {
        _EVIDENCE: "no question has passages of a known side in chat, or exact beliefs",
        _ACCURACY: "too few questions have an outcome",
    }
    checked = {check.topic for check in checks}
    return [f"{topic} ({cause})" for topic, cause in causes.items() if topic not in checked]
