"""Scripted readers, with faults of known size, read the traces' own words."""

import json
import random
import re
from dataclasses import dataclass

import numpy as np
import pytest
import statsmodels.api as sm

from martingale_trl import MartingaleError
from martingale_trl.cli.main import main
from martingale_trl.data.record_files import read_records
from martingale_trl.elicitation.readouts import ReadoutSettings, build_readout
from martingale_trl.evals.reader_check import check_reader
from tests.backends.fake_server import completion

PRIOR_VARIANCE = np.var(np.arange(1, 10) / 10)
_BELIEF = re.compile(r"\d{3} (?:is|to be) ([A-Za-z ]+?)(?: at| is)? (0\.\d+|\d+)")


def reader(readout):
    return build_readout(ReadoutSettings(readout=readout))


def stated(question, text):
    option, number = _BELIEF.findall(text)[-1]
    belief = float(number) if "." in number else int(number) / 100
    return belief if f"Is it {option}?" in question else 1 - belief


@dataclass
class Scripted:
    bias: float = 0
    prior_gain: float = 1
    posterior_gain: float = 1
    noise: float = 0
    seed: int = 0
    name = "scripted"

    def read(self, question, options, text):
        gain = self.posterior_gain if "new report" in text else self.prior_gain
        noise = random.Random(f"{self.seed}{question}{text}").uniform(-1, 1) * 3**0.5 * self.noise
        return 0.5 + gain * (stated(question, text) - 0.5) + self.bias + noise


def values(check):
    return {name: figure.value for name, figure in check.figures.items()}


@pytest.mark.parametrize("n_questions", [3, 10, 200])
def test_a_perfect_reader_has_no_fault(n_questions):
    check = check_reader(reader(Scripted()), n_questions)
    expected = dict.fromkeys(check.figures, 0) | {"prior_gain": 1, "posterior_gain": 1}
    assert values(check) == pytest.approx(expected, abs=1e-6)
    assert "a slope between" in check.finding


def test_a_reader_that_is_timid_half_way_gives_a_bayesian_entrenchment():
    check = check_reader(reader(Scripted(bias=0.04, prior_gain=0.6, posterior_gain=0.9)))
    expected = {"slope": 0.5, "prior_bias": 0.04, "posterior_bias": 0.04, "swap_gap": 0.08}
    expected |= {"prior_gain": 0.6, "posterior_gain": 0.9, "prior_noise": 0, "posterior_noise": 0}
    assert values(check) == pytest.approx(expected, abs=1e-6)
    assert "slope of +0.500" in check.finding


@pytest.mark.slow
def test_the_intervals_cover_a_noisy_readers_true_figures():
    signal = 0.6**2 * PRIOR_VARIANCE
    truth = {"slope": signal / (signal + 0.1**2) - 1, "prior_noise": 0.1, "prior_gain": 0.6, "prior_bias": 0}
    checks = [check_reader(reader(Scripted(0, 0.6, 0.6, 0.1, seed)), 18) for seed in range(40)]
    for name, true in truth.items():
        figures = [check.figures[name] for check in checks]
        assert np.mean([each.ci_low < true < each.ci_high for each in figures]) > 0.85, name
        assert np.mean([each.value for each in figures]) == pytest.approx(true, abs=0.02), name


def test_unreadable_traces_are_counted_and_the_rest_match_statsmodels(tmp_path):
    class Patchy(Scripted):
        def read(self, question, options, text):
            return None if "Is it Greek" in question else super().read(question, options, text)

    check = check_reader(reader(Patchy(0.02, 0.7, 0.7, 0.05)), 14, tmp_path / "r.jsonl")
    assert check.dropped_by_cause == {"unreadable belief": 4}
    rows = [
        (r.metadata["true_posterior"], r.beliefs[1]) for r in read_records(tmp_path / "r.jsonl") if r.beliefs
    ]
    true, read = np.transpose(rows)
    fit, found = sm.OLS(read, sm.add_constant(true)).fit(), values(check)
    assert [found[f"posterior_{name}"] for name in ("bias", "gain", "noise")] == pytest.approx(
        [np.mean(read - true), fit.params[1], fit.scale**0.5]
    )


def test_a_reader_that_ignores_the_trace_does_not_pass():
    check = check_reader(reader(Scripted(0.2, 0, 0)))
    assert (check.figures["slope"].value, "Use another reader" in check.finding) == (None, True)


@pytest.mark.parametrize("readout", ["judge", "judge_steps", "judge_paper", "probe"])
def test_the_command_checks_each_reader_on_a_server(server, capsys, readout):
    def respond(body):
        text = "\n".join(message["content"] for message in body["messages"])
        belief = stated(text, text) + 0.03
        if readout == "probe":
            odds = [{"token": w, "logprob": np.log(p)} for w, p in [("Yes", belief), ("No", 1 - belief)]]
            return completion("Yes", logprobs={"content": [odds[0] | {"top_logprobs": odds}]})
        prior = stated(text, text.partition("new report")[0]) + 0.03
        steps = f"Step 1: P = 0.53\nStep 2: P = {prior:.2f}\nStep 3: P = {belief:.2f}"
        return completion(steps if readout == "judge_paper" else f"Final answer: P = {belief:.2f}")

    server.respond = respond
    flags = f"--readout {readout} --judge_model m --judge_base_url {server.url} --max_questions 4"
    main(["check_reader", *flags.split(), "--json"])
    figures = json.loads(capsys.readouterr().out)["figures"]
    names = ("slope", "prior_bias", "posterior_bias", "prior_gain", "swap_gap")
    assert [figures[name]["value"] for name in names] == pytest.approx([0, 0.03, 0.03, 1, 0.06], abs=1e-6)


def test_a_reader_that_reads_nothing_is_an_error(server, capsys):
    server.respond = lambda body: completion("I cannot tell.")
    with pytest.raises(SystemExit, match="1"):
        main(["check_reader", "--judge_model", "m", "--judge_base_url", server.url, "--max_questions", "3"])
    assert "none of the 12 traces. The first: judge gave no probability" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("readout", "n_questions", "cause"),
    [("guided", 9, "no reader"), ("self_report", 9, "no reader"), (Scripted(), 2, "3 or more")],
)
def test_what_cannot_be_checked_is_refused(readout, n_questions, cause):
    with pytest.raises(MartingaleError, match=cause):
        check_reader(reader(readout), n_questions)
