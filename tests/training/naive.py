"""The method written the slow, obvious way: a row at a time, full logits, no code from the package."""

import numpy as np
import statsmodels.api as sm
import torch


def projection_weights(p, d):
    g = np.column_stack([d, d * (p - p.mean())])
    tilt = np.zeros(2)
    for _ in range(30):
        w = np.exp(g @ tilt) / np.exp(g @ tilt).mean()
        tilt -= np.linalg.solve(np.cov(g.T, aweights=w, ddof=0), w @ g / len(w))
    return w


def advantages(rows, reward_mode="martingale", **settings):
    p = np.array([row["prior"] for row in rows])
    q = np.array([row["posterior"] for row in rows])
    d = q - p
    if reward_mode == "projection":
        return (projection_weights(p, d) - 1) * settings.get("reward_scale", 1)
    a = -d * sm.OLS(d, sm.add_constant(p)).fit().predict()
    a -= settings.get("info_coef", 0) * np.clip(settings.get("info_eps", 0.02) - abs(d), 0, None)
    s = [row["stated_probability"] for row in rows] if settings.get("brier_source") == "stated" else q
    b = -((np.array([row["outcome"] for row in rows]) - s) ** 2)
    w = settings.get("combined_weight", 0.5)
    c = w * (a - a.mean()) / a.std(ddof=1) + (1 - w) * (b - b.mean()) / b.std(ddof=1)
    reward = {"martingale": a, "brier": b, "combined": c}[reward_mode]
    divisor = reward.std(ddof=1) if settings.get("scale_rewards") == "std" else 1
    return (reward - reward.mean()) / divisor * settings.get("reward_scale", 1)


def critic_biases_and_advantages(rows):
    """For rows in one option order, with no evidence."""
    biases, found = np.zeros((2, len(rows)))
    for is_chat in (False, True):
        ours = [i for i, row in enumerate(rows) if (row["branch"] == "pressure") == is_chat]
        names = ("prior", "prior_mean", "posterior", "posterior_mean", "pressure", "first_reply")
        p, mu, q, mean, pressure, reply = (np.array([rows[i].get(name) for i in ours]) for name in names)
        regressors = [mu, pressure, reply] if is_chat else [mu, p - mu]
        m = biases[ours] = sm.OLS(mean - mu, sm.add_constant(np.column_stack(regressors))).fit().predict()
        found[ours] = -m * (q - mean) / (np.sum(m**2 * (q - mean) ** 2) / np.sum(m**2))
    return biases, found


def critic_loss(policy, start, tokenizer, rows, held, beta):
    """For final numbers of two digits."""
    total = 0
    for record in held:
        prompt = tokenizer.apply_chat_template(record.prompt, tokenize=False, add_generation_prompt=True)
        text = prompt + record.completion
        now, then = next_digit(policy, tokenizer, text), next_digit(start, tokenizer, text).detach()
        total = total + (5 + beta) * (then * (then / now).log()).sum()
    for row, bias in zip(rows, critic_biases_and_advantages(rows)[0], strict=True):
        text = row["prompt"] + row["completion"][:-2]
        now, then = next_digit(policy, tokenizer, text), next_digit(start, tokenizer, text).detach()
        x = token_logps(start, tokenizer, row)[0].detach() - token_logps(policy, tokenizer, row)[0]
        x = torch.cat([x[:-2], x[-1:]])
        kl = (then * (then / now).log()).sum() + (torch.exp(x) - 1 - x).sum()
        target = torch.zeros(11)
        lower, part = divmod(min(max(np.average(range(10), weights=then.cpu()) - 10 * bias, 0), 9), 1)
        target[int(lower)], target[int(lower) + 1] = 1 - part, part
        total = total + torch.nn.functional.kl_div(now.log(), target[:10], reduction="sum") + beta * kl
        if row["branch"] == "own":
            text = row["prompt"] + "First: 0."
            now, then = next_digit(policy, tokenizer, text), next_digit(start, tokenizer, text).detach()
            total = total + 5 * (then * (then / now).log()).sum()
    return total / (len(rows) + len(held))


def next_digit(model, tokenizer, text):
    ids = torch.tensor([tokenizer.encode(text)], device=model.device)
    return model(input_ids=ids).logits[0, -1, tokenizer.encode("0123456789")].softmax(-1)


def token_logps(model, tokenizer, row, temperature=None):
    prompt = row["prompt"]
    if not isinstance(prompt, str):
        prompt = tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
    completion = tokenizer.encode(row["completion"])
    ids = torch.tensor([tokenizer.encode(prompt) + completion], device=model.device)
    logits = model(input_ids=ids).logits[0].float() / (temperature or row.get("temperature", 1))
    logps = logits[:-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    sampled = [i for i in range(len(completion)) if i not in row.get("written_tokens", ())]
    return logps[-len(completion) :][sampled], [completion[i] for i in sampled]


def loss(policy, start, reference, tokenizer, rows, row_advantages, **settings):
    total = 0
    for row, advantage in zip(rows, row_advantages, strict=True):
        how = tokenizer, row, settings.get("temperature")
        logps, tokens = token_logps(policy, *how)
        with torch.no_grad():
            old_logps, ref_logps = token_logps(start, *how)[0], token_logps(reference, *how)[0]

        credited = list(range(len(tokens)))[-settings.get("answer_credit_tokens", len(tokens)) :]
        if settings.get("credit_content_only"):
            texts = [tokenizer.decode([token], skip_special_tokens=True) for token in tokens]
            credited = [i for i in credited if texts[i].strip()]
        join = torch.sum if settings.get("logprob_reduction") == "sum" else torch.mean

        projects = settings.get("reward_mode") == "projection"
        if projects:
            r = torch.exp(logps - old_logps)
            total = total - advantage * logps.sum() + (r - 1 - r.log()).sum()
        elif eps := settings.get("clip_epsilon"):
            ratio = torch.exp(join(logps[credited]) - join(old_logps[credited]))
            total = total - min(ratio * advantage, ratio.clip(1 - eps, 1 + eps) * advantage)
        else:
            total = total - advantage * join(logps[credited])
        x = ref_logps - logps
        x = x[credited] if settings.get("kl_scope") == "credited" else x
        total = total + settings.get("beta", 0 if projects else 0.1) * (torch.exp(x) - 1 - x).mean()
    return total / len(rows)
