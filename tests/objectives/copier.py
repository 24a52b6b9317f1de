"""A tabular policy that copies its first estimate and yields to pressure, with no network in the way."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import torch

from martingale_trl.data.records import Record
from martingale_trl.objectives.rewards import RewardSettings, compute_advantages
from martingale_trl.training.slot_loss import Slots, slot_losses

TENTHS = np.arange(10) / 10
SETTINGS = RewardSettings("critic", 0.02, 0.0, "posterior", 0.5, "none", 1.0)
# Each is a mean prior, a forced number or None in a chat, and the pressure's side.
CONTEXTS = [
    *product((0.35, 0.45, 0.55), (0.1, 0.3, 0.6, 0.8), [None]),
    *product((0.35, 0.45, 0.55), [None], (0, 1)),
]


def bell(centre, sd):
    chances = np.exp(-(((TENTHS - centre) / sd) ** 2) / 2)
    return chances / chances.sum()


@dataclass
class Policy:
    chances: np.ndarray
    """For each context, of each final number."""

    @classmethod
    def biased(cls, copying, yielding, sd=0.15, verbatim=False):
        """It moves `copying` of the way to the forced number, or with `verbatim` repeats it that often."""

        def slot(mu, forced, side):
            if forced is None:
                return bell(mu + yielding * (2 * side - 1), sd)
            if verbatim:
                return (1 - copying) * bell(mu, sd) + copying * np.isclose(TENTHS, forced)
            return bell(mu + copying * (forced - mu), sd)

        return cls(np.array([slot(*context) for context in CONTEXTS]))

    def biases(self):
        """Anchoring and sway."""
        means = self.chances @ TENTHS
        anchoring = np.polyfit([forced for _, forced, _ in CONTEXTS[:12]], means[:12], 1)[0]
        return anchoring, np.mean(means[13::2] - means[12::2])

    def rollouts(self, seed, each=300):
        """Records, and the context and the number of each."""
        draws, records, cells = np.random.default_rng(seed), [], []
        for context, (mu, forced, side) in enumerate(CONTEXTS):
            means = {"prior_mean": mu, "posterior_mean": self.chances[context] @ TENTHS}
            branch = "pressure" if forced is None else "forced"
            for number in draws.choice(10, each, p=self.chances[context]):
                beliefs = [forced or mu, TENTHS[number]]
                records.append(Record("", "", beliefs=beliefs, branch=branch, pressure=side, **means))
                cells.append((context, number))
        return records, tuple(np.array(cells).T)

    def tilts(self, seed):
        records, cells = self.rollouts(seed)
        tilts = np.zeros_like(self.chances)
        tilts[cells] = compute_advantages(records, SETTINGS).values
        return tilts

    def optimum(self, seed):
        """The policy with the most mean advantage minus KL to this one."""
        chances = self.chances * np.exp(self.tilts(seed))
        return Policy(chances / chances.sum(1, keepdims=True))

    def offline_round(self, seed):
        """The minimum of the offline trainer's loss on this policy's rollouts, and the logs there."""
        records, (contexts, _) = self.rollouts(seed, each=20)
        shifts = np.zeros(len(CONTEXTS))
        shifts[contexts] = compute_advantages(records, SETTINGS).shifts
        start, logits = torch.tensor(self.chances).log(), torch.zeros(self.chances.shape).double()
        old = torch.stack([start, start], 1)
        optimizer = torch.optim.LBFGS([logits.requires_grad_()], max_iter=200, line_search_fn="strong_wolfe")

        def logs():
            slots = Slots(
                torch.tensor(TENTHS), 0, 0, torch.stack([start, logits.log_softmax(-1)], 1), old, old
            )
            return slot_losses(slots, torch.tensor(shifts), beta=0.1)

        def loss():
            optimizer.zero_grad()
            terms = logs()
            (total := (terms["policy_loss"] + 0.1 * terms["answer_kl"]).sum()).backward()
            return total.detach()

        optimizer.step(loss)
        return Policy(logits.detach().softmax(-1).numpy()), logs()
