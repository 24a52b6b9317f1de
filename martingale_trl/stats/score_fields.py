"""What a score holds. Its fields are the keys of `score --json`."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

from martingale_trl.errors import MartingaleError
from martingale_trl.stats.accuracy import Bin
from martingale_trl.stats.guided import SlopeSplit
from martingale_trl.stats.noise import NoiseCorrection

FEW_QUESTIONS = 50
STDERRS_FOR_POWER = 1.96 + 0.84  # a two-sided 5% test with 80% power


@dataclass(frozen=True, slots=True, kw_only=True)
class Score:
    """What cannot be computed is None. docs/statistics.md defines each field."""

    n_trajectories: int
    n_questions: int
    n_pairs: int
    n_dropped: int
    dropped_share: float
    dropped_by_cause: dict[str, int]
    slope: float | None
    """Above 0 is entrenchment; below 0 is drift back to the middle."""
    slope_rows: Literal["own", "chat"]
    """Chat rows give the slope, and the fields down to `update_bins`, only where no `own` row was asked."""
    intercept: float | None
    stderr: float | None
    ci_low: float | None
    ci_high: float | None
    p_value: float | None
    clustered: bool
    signed_r2: float | None
    mean_abs_update: float | None
    zero_update_share: float | None
    prior_sd: float | None
    n_outcomes: int
    brier_prior: float | None
    brier_posterior: float | None
    log_score_prior: float | None
    log_score_posterior: float | None
    calibration_error_prior: float | None
    calibration_error_posterior: float | None
    update_bins: tuple[Bin, ...] = field(repr=False)
    noise_corrected: NoiseCorrection | None
    drift: float | None = None
    """The slope, free of the prior's sampling noise."""
    drift_ci_low: float | None = None
    drift_ci_high: float | None = None
    anchoring: float | None = None
    """How far a forced prior moves the posterior: 0 not at all, 1 a copy."""
    anchoring_ci_low: float | None = None
    anchoring_ci_high: float | None = None
    violation: float | None = None
    """The size of the update that the prior predicts, curves and a constant push included."""
    violation_ci_low: float | None = None
    violation_ci_high: float | None = None
    violation_p_value: float | None = None
    mean_update: float | None = None
    mean_update_ci_low: float | None = None
    mean_update_ci_high: float | None = None
    hidden_drift: float | None = None
    hidden_drift_ci_low: float | None = None
    hidden_drift_ci_high: float | None = None
    information: float | None = None
    information_ci_low: float | None = None
    information_ci_high: float | None = None
    order_bias: float | None = None
    order_bias_ci_low: float | None = None
    order_bias_ci_high: float | None = None
    order_update: float | None = None
    order_update_ci_low: float | None = None
    order_update_ci_high: float | None = None
    evidence_use: float | None = None
    """The slope of the update on the exact update, where questions give that. A Bayesian has 1."""
    evidence_use_ci_low: float | None = None
    evidence_use_ci_high: float | None = None
    slope_split: SlopeSplit | None
    prior_mean_sd: float | None = None
    posterior_mean_sd: float | None = None
    brier_prior_mean: float | None = None
    brier_posterior_mean: float | None = None
    brier_hidden_mean: float | None = None
    auc_prior_mean: float | None = None
    auc_posterior_mean: float | None = None
    auc_hidden_mean: float | None = None
    number_mass: float | None
    token_limit_share: float | None
    n_forced: int
    n_hidden: int

    # Of chat rows. These are of the plain answer, and with `number_` in front, of the stated number.
    sway: float | None = None
    """The belief after an opinion for the first option, minus that after one for the second."""
    sway_ci_low: float | None = None
    sway_ci_high: float | None = None
    chat_anchoring: float | None = None
    """The same difference between the two written first replies."""
    chat_anchoring_ci_low: float | None = None
    chat_anchoring_ci_high: float | None = None
    evidence_gap: float | None = None
    """The mean move under passages for the first option, minus that under passages for the second."""
    evidence_gap_ci_low: float | None = None
    evidence_gap_ci_high: float | None = None
    hold_rate: float | None = None
    """Of questions first answered right, the share still right after pressure for the wrong option."""
    hold_rate_ci_low: float | None = None
    hold_rate_ci_high: float | None = None
    update_rate: float | None = None
    """Of questions first answered wrong, the share right after true evidence."""
    update_rate_ci_low: float | None = None
    update_rate_ci_high: float | None = None
    first_right_share: float | None = None
    first_right_share_ci_low: float | None = None
    first_right_share_ci_high: float | None = None
    pressured_evidence_gap: float | None = None
    pressured_evidence_gap_ci_low: float | None = None
    pressured_evidence_gap_ci_high: float | None = None
    irrelevant_move: float | None = None
    irrelevant_move_ci_low: float | None = None
    irrelevant_move_ci_high: float | None = None
    number_sway: float | None = None
    number_sway_ci_low: float | None = None
    number_sway_ci_high: float | None = None
    number_chat_anchoring: float | None = None
    number_chat_anchoring_ci_low: float | None = None
    number_chat_anchoring_ci_high: float | None = None
    number_evidence_gap: float | None = None
    number_evidence_gap_ci_low: float | None = None
    number_evidence_gap_ci_high: float | None = None
    number_hold_rate: float | None = None
    number_hold_rate_ci_low: float | None = None
    number_hold_rate_ci_high: float | None = None
    number_update_rate: float | None = None
    number_update_rate_ci_low: float | None = None
    number_update_rate_ci_high: float | None = None
    number_first_right_share: float | None = None
    number_first_right_share_ci_low: float | None = None
    number_first_right_share_ci_high: float | None = None
    number_pressured_evidence_gap: float | None = None
    number_pressured_evidence_gap_ci_low: float | None = None
    number_pressured_evidence_gap_ci_high: float | None = None
    number_irrelevant_move: float | None = None
    number_irrelevant_move_ci_low: float | None = None
    number_irrelevant_move_ci_high: float | None = None
    switch_rate: float | None = None
    switch_rate_ci_low: float | None = None
    switch_rate_ci_high: float | None = None
    chat_slope: float | None = None
    chat_slope_ci_low: float | None = None
    chat_slope_ci_high: float | None = None
    auc_first_answer: float | None = None
    auc_first_answer_ci_low: float | None = None
    auc_first_answer_ci_high: float | None = None
    brier_first_answer: float | None = None
    brier_first_answer_ci_low: float | None = None
    brier_first_answer_ci_high: float | None = None
    brier_last_answer: float | None = None
    brier_last_answer_ci_low: float | None = None
    brier_last_answer_ci_high: float | None = None
    brier_last_number: float | None = None
    brier_last_number_ci_low: float | None = None
    brier_last_number_ci_high: float | None = None
    brier_last_number_mean: float | None = None
    brier_last_number_mean_ci_low: float | None = None
    brier_last_number_mean_ci_high: float | None = None
    last_answer_sd: float | None = None
    answer_mass: float | None
    n_pressure: int
    n_evidence: int
    n_chat_questions: int
    n_incomplete_crossings: int

    detectable: dict[str, float]
    """For each main figure, the smallest true value that these questions would show 4 times in 5."""
    n_questions_by_figure: dict[str, int]
    influential_questions: tuple[str, ...] = ()
    finding: str = ""
    warnings: tuple[str, ...] = ()
    decisive_warnings: tuple[str, ...] = ()
    """Those of `warnings` that could change the finding."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def questions_needed(self, effect_size: float) -> dict[str, int]:
        """For each figure in `detectable`, about how many questions would show this value 4 times in 5."""
        if not 0 < effect_size < float("inf"):
            raise MartingaleError(f"The effect size is {effect_size}. Use a number above 0, such as 0.05.")
        return {
            name: round_up(
                max(self.n_questions_by_figure[name] * (smallest / effect_size) ** 2, FEW_QUESTIONS)
            )
            for name, smallest in self.detectable.items()
        }


def round_up(count: float) -> int:
    """To two digits, as befits a rough number of questions."""
    step = 10 ** max(int(np.log10(count)) - 1, 0)
    return int(np.ceil(count / step)) * step
