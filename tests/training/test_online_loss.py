"""The online trainer's steps against the formulas, on full logits and one turn at a time."""

import copy
from collections import defaultdict
from itertools import chain

import numpy as np
import pytest
import torch
from peft import get_peft_model

from tests.tiny import tiny_tokenizer
from tests.training.guided_model import QUESTIONS, numerate_model, online_trainer, watch_sampling
from tests.training.helpers import largest_gap, lora, nudge, trained_weights

DIGITS = tiny_tokenizer().encode("0123456789")
TENTHS = torch.arange(10) / 10
TEMPERATURE, CAP = 0.8, 1.1


class NaiveTurn:
    """One token is one character here, so a turn's parts are found in its text."""

    def __init__(self, model, record, spliced=False):
        turn = record.training.spliced if spliced else record
        ids = turn.completion_ids
        logits = model(torch.tensor([record.prompt_ids + ids])).logits[0, len(record.prompt_ids) - 1 : -1]
        self.logps = (logits / TEMPERATURE).log_softmax(-1)[range(len(ids)), ids]
        self.sampled = torch.tensor(turn.sampled_mask, dtype=torch.bool)
        label = tiny_tokenizer().encode(") = 0.")
        slots = [i for i in range(len(ids)) if ids[max(i - len(label), 0) : i] == label]
        self.slots = (logits[slots][:, DIGITS] / TEMPERATURE).log_softmax(-1)
        self.reasoning = self.sampled.clone()
        for slot in slots:
            self.reasoning[slot : slot + 2] = False
        if not spliced:
            self.importance = (self.logps.detach() - torch.tensor(record.logprobs)).exp().clamp(max=CAP)


def twohot_loss(slot, first_digit_target):
    place = float(np.clip(10 * first_digit_target, 0, 9))
    low = min(int(place), 8)
    return -((low + 1 - place) * slot[low] + (place - low) * slot[low + 1])


def naive_critic(earlier):
    mu, p, q = np.array([(r.prior_mean, r.beliefs[0], r.posterior_mean) for r in earlier]).T
    hats = [np.interp(mu, np.linspace(0, 1, 11), hat) for hat in np.eye(11)]
    features = np.column_stack([*hats, p - mu]) / np.sqrt(len(mu))
    ridge = np.diag(np.sqrt([0.001] * 11 + [0.00001]))
    wanted = np.concatenate([(q - mu) / np.sqrt(len(mu)), np.zeros(12)])
    return np.linalg.lstsq(np.vstack([features, ridge]), wanted)[0]


def naive_question_loss(model, records, weights, beta, critic, advantage):
    terms, reinforced = defaultdict(list), defaultdict(list)
    for record in records:
        turn = NaiveTurn(model, record)
        first = NaiveTurn(model, record, spliced=True) if record.branch == "hidden" else turn
        after_prior, after_posterior = record.training.later_digits
        mu = first.slots[0].exp() @ TENTHS + after_prior
        q = turn.slots[-1].exp() @ TENTHS + after_posterior
        reasoning = (turn.importance * turn.logps)[turn.reasoning].sum()
        if record.outcome is not None:
            terms["brier_loss"].append((q - record.outcome) ** 2 + (mu - record.outcome) ** 2)
            reinforced["brier_loss", record.branch].append(((q.item() - record.outcome) ** 2, reasoning))
        if record.branch == "own":
            m = np.interp(mu.item(), np.linspace(0, 1, 11), critic[:11])
            push = m + critic[11] * (record.beliefs[0] - mu.item())
            sharpen = 0.005 * twohot_loss(first.slots[0], mu.item() - after_prior)
            terms["critic_0_2"].append(push * q - m * mu + sharpen)
            reinforced["critic_0_2", "own"].append((push * (q - mu).item(), reasoning))
            terms["martingale"].append(
                -advantage[record.id] * (turn.importance * turn.logps)[turn.sampled].mean()
            )
        else:
            x = first.logps[first.reasoning] - turn.logps[turn.reasoning].detach()
            kl = (turn.importance[turn.reasoning] * (x.exp() - 1 - x)).sum() / max(len(x), 1)
            kl += torch.nn.functional.kl_div(first.slots[-1], turn.slots[-1].detach().exp(), reduction="sum")
            terms["consistency"].append(kl + (mu - q.item()) ** 2)
        with model.disable_adapter(), torch.no_grad():
            reference = NaiveTurn(model, record).logps
        x = (reference - turn.logps)[turn.sampled]
        terms["kl"].append((x.exp() - 1 - x).mean())
    totals = {name: sum(found) for name, found in terms.items()}
    for (name, _), ((cost, logp), (other_cost, other_logp)) in reinforced.items():
        totals[name] += (cost - other_cost) * logp + (other_cost - cost) * other_logp
    return sum((weights | {"kl": beta})[name] * total / len(terms[name]) for name, total in totals.items())


@pytest.mark.parametrize("model_type", ["qwen3", "gemma2"])  # packed, and padded with capped logits
def test_every_step_matches_the_naive_loss(tmp_path, model_type):
    weights = {"consistency": 1.0, "critic_0_2": 3.0, "brier_loss": 2.0, "martingale": 5.0}
    model = get_peft_model(numerate_model(model_type=model_type), lora())
    nudge(model, seed=1, size=0.05)
    naive = copy.deepcopy(model)
    trainer = online_trainer(
        tmp_path, QUESTIONS[:8], model, peft_config=None, objectives=weights, beta=0.5, num_generations=2,
        per_device_train_batch_size=1, gradient_accumulation_steps=2, steps_per_generation=4,
        window_questions=4, temperature=TEMPERATURE, importance_sampling_cap=CAP, learning_rate=0.3,
    )  # fmt: skip
    passes, steps, compute_loss = watch_sampling(trainer), defaultdict(list), trainer.compute_loss

    def watched(model, inputs, **how):
        asked = [question.rollouts[0].row.record.question_id for question in inputs["batch"].rows]
        steps[trainer.state.global_step] += asked
        return compute_loss(model, inputs, **how)

    trainer.compute_loss = watched
    trainer.train()

    assert sorted(chain(*steps.values())) == [question["id"] for question in QUESTIONS[:8]]
    start, optimizer = trained_weights(naive), torch.optim.SGD(naive.parameters(), lr=0.3)
    for step, questions in steps.items():
        own = [[record for record in records if record.branch == "own"] for records in passes]
        critic = naive_critic(own[0]) if step >= 2 else np.zeros(12)
        p, q = np.array([record.beliefs for record in own[step // 2]]).T
        reward = -(q - p) * np.polyval(np.polyfit(p, q - p, 1), p)
        advantage = dict(zip([record.id for record in own[step // 2]], reward - reward.mean(), strict=True))
        groups = [[r for r in passes[step // 2] if r.question_id == question] for question in questions]
        loss = sum(naive_question_loss(naive, group, weights, 0.5, critic, advantage) for group in groups) / 2
        assert trainer.state.log_history[step]["loss"] == pytest.approx(loss.item(), abs=1e-5)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert largest_gap(trained_weights(naive), start) > 0.01
    assert largest_gap(trained_weights(trainer.model), trained_weights(naive)) < 1e-5
    importance = [entry["importance"] for entry in trainer.state.log_history[:4]]
    assert importance[::2] == pytest.approx([1, 1], abs=1e-4)  # The sampler is the policy, until it steps.
    assert abs(importance[1] - 1) > 1e-3
