import json

import numpy as np
import pytest
from matplotlib.image import imread

from martingale_trl import MartingaleError
from martingale_trl.data.records import Record
from martingale_trl.reporting.plots import brier_change_figure, save_update_plot, update_figure
from martingale_trl.reporting.training_curves import learning_curves_figure, read_curves, training_figure
from martingale_trl.stats.belief_table import BeliefTable
from martingale_trl.stats.score import score_beliefs
from tests.beliefs import simulated_run


def records_of(*trajectories, outcome=None):
    return [
        Record(str(n), str(n), beliefs=beliefs, outcome=outcome) for n, beliefs in enumerate(trajectories)
    ]


def test_coinciding_pairs_become_one_larger_dot_under_the_fitted_line():
    sample = BeliefTable.from_records(records_of([0.2, 0.1], [0.2, 0.1], [0.2, 0.1], [0.8, 0.85]))
    (axes,) = update_figure({"run": sample}, {"run": score_beliefs(sample)}).axes
    (dots,) = axes.collections
    np.testing.assert_allclose(dots.get_offsets(), [[0.2, -0.1], [0.8, 0.05]])
    assert dots.get_sizes()[0] == pytest.approx(3 * dots.get_sizes()[1])
    np.testing.assert_allclose(axes.lines[-1].get_xydata(), [[0.2, -0.1], [0.8, 0.05]])


def test_runs_with_no_slope_and_odd_names_are_still_drawn(tmp_path):
    runs = {
        r"$\not maths$": simulated_run(0.2, seed=0, questions=20, spread=0),
        "unreadable": simulated_run(0.2, seed=0, questions=20, unreadable=1),
    }
    save_update_plot(runs, tmp_path / "new" / "plot.png")
    assert imread(tmp_path / "new" / "plot.png").std() > 0


def test_brier_changes_are_after_minus_before_on_paired_questions():
    before = records_of([0.5, 0.6], [0.4, 0.2], [0.1, 0.1], outcome=1)
    after = records_of([0.7, 0.5], [0.4, 0.1], None, outcome=1)
    for axes, mean in zip(
        brier_change_figure([*map(BeliefTable.from_records, (before, after))]).axes,
        (-0.08, 0.13),
        strict=True,
    ):
        assert axes.lines[-1].get_xdata()[0] == pytest.approx(mean)
        assert sum(bar.get_height() for bar in axes.patches) == 2


def test_curves_skip_bookkeeping_and_own_up_to_broken_values(tmp_path):
    history = [
        {"step": 1, "epoch": 0.5, "clip_ratio": 0, "loss": 0.3, "note": "warm"},
        {"step": 2, "epoch": 1.0, "loss": float("nan"), "eval_loss": 0.2, "eval_runtime": 3.0},
        {"step": 2, "train_runtime": 9.0, "train_loss": 0.3, "total_flos": 1e9},
    ]
    (tmp_path / "state.json").write_text(json.dumps({"log_history": history}))
    titles = [axes.get_title() for axes in training_figure(read_curves(tmp_path / "state.json")).axes]
    assert titles == ["loss (1 not finite)", "clip_ratio", "eval_loss"]


@pytest.mark.parametrize(
    "text", ['{"log_hist', "[]", "{}", '{"log_history": [1]}', '{"log_history": [{"kl": 1}]}']
)
def test_a_broken_trainer_state_is_named(tmp_path, text):
    (tmp_path / "state.json").write_text(text)
    with pytest.raises(MartingaleError, match=r"state\.json is not a trainer state"):
        read_curves(tmp_path / "state.json")


def test_a_figure_logged_once_for_the_round_is_no_curve(tmp_path):
    log = [{"step": 1, "loss": 0.2, "rows": 64}, {"step": 2, "loss": 0.1, "eval_loss": 0.3}]
    (tmp_path / "state.json").write_text(json.dumps({"log_history": log}))
    assert list(read_curves(tmp_path / "state.json")) == ["loss", "eval_loss"]


def test_a_learning_curve_has_the_paired_interval_of_each_change_from_the_start():
    change = {"slope": {"estimate": -0.2, "ci_low": -0.35, "ci_high": -0.1}}
    figure = learning_curves_figure({"run": [[{"slope": 0.3}, {"slope": 0.1, "changes": change}]]})
    np.testing.assert_allclose(figure.axes[0].collections[0].get_segments()[-1], [[1, -0.05], [1, 0.2]])
