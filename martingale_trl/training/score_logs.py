"""The figures of a score that go into a trainer's logs."""

from martingale_trl.stats.score import Score

_LOGGED = (
    "n_trajectories",
    "slope",
    "stderr",
    "signed_r2",
    "mean_abs_update",
    "zero_update_share",
    "prior_sd",
    "brier_prior",
    "brier_posterior",
)


def score_logs(score: Score, *also: str) -> dict[str, float]:
    """A figure that does not exist is left out: 0 would read as success, and JSON has no NaN."""
    figures = {name: getattr(score, name) for name in (*_LOGGED, *also)}
    return {name: value for name, value in figures.items() if value is not None}
