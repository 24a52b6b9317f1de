"""The runs that two ranks and one process must agree on."""

from peft import get_peft_model
from transformers import BitsAndBytesConfig

from tests.tiny import save_tiny_model, tiny_model
from tests.training.guided_model import QUESTIONS, online_trainer, save_chatty_model, save_numerate_model
from tests.training.helpers import cued_rows, lora, make_rows, make_trainer, nudge

RANKS = 2
# Global batches of 8, 8 and 3: in the last step one pass on one rank has no row.
ROWS = [row | {"temperature": 0.7 if i % 5 else 1.0} for i, row in enumerate(make_rows(19, prompts=6))]
COMMON = {
    "reward_mode": "combined",
    "clip_epsilon": 0.05,
    "beta": 1.0,
    "ols_scope": "batch",
    "num_train_epochs": 2,
    "activation_checkpointing": True,
    "eval_strategy": "epoch",
    "per_device_eval_batch_size": 2,
}
# With so large an epsilon, a gradient of the wrong size still shows.
ADAMW = {"optim": "adamw_torch", "adam_epsilon": 1.0, "adam_beta1": 0.5, "weight_decay": 0.1}
SCENARIOS = {
    "lora": {"model": "untied", "peft": True},
    "full": {"model": "untied"},
    "second-round": {"model": "adapter", "share_prompts": True, "max_grad_norm": 0.05},
    "full-tied-ref-model": {"model": "tied", "ref_model": "other", "ols_scope": "round"},
    "capped": {"model": "capped", "peft": True, "temperature": 0.8} | ADAMW,
    "cued": {
        "model": "untied",
        "peft": True,
        "rows": cued_rows(6),
        "reward_mode": "critic",
        "clip_epsilon": 0.0,
        "ols_scope": "round",
        "learning_rate": 0.01,
    },
    "projection": {
        "model": "adapter",
        "reward_mode": "projection",
        "clip_epsilon": 0.0,
        "ols_scope": "round",
        "learning_rate": 0.005,
    },
}

# Steps of 4, 4 and 3 questions: in the last, one pass on one rank has none.
ONLINE = {
    "objectives": {"consistency": 1, "critic": 1, "brier_loss": 1, "martingale": 1},
    "window_questions": 4,
    "num_train_epochs": 2,
    "activation_checkpointing": True,
    "per_device_train_batch_size": 1,
    "learning_rate": 0.02,
}
FEW = {"questions": QUESTIONS[:2], "num_train_epochs": 6, "objectives": {"consistency": 1, "brier_loss": 1}}
TEACHER = {
    "model": "chatty",
    "objectives": {"clean_teacher": 1},
    "teacher_min_auc": 0,
    "activation_checkpointing": False,
    "questions": [{"question": f"Day {n}?", "evidence_for": "Wet." if n % 2 else None} for n in range(3)],
    "num_train_epochs": 6,
}
ONLINE_SCENARIOS = {
    "online": {"beta": 0.5},
    "online-handed-over": {"sampler": {"backend": "transformers", "backend_options": {"dtype": "float32"}}},
    "online-full": {"peft_config": None},
    "online-teacher": TEACHER,
    "online-ahead": FEW
    | {"use_vllm": True, "vllm_mode": "server", "steps_per_generation": None, "learning_rate": 0.05},
}

# Changes to a scenario, for runs named SCENARIO:TWIST
TWISTS = {
    "bf16": {"bf16": True, "model": "adapter"},
    "4bit": {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")},
    "adamw": ADAMW,
    "memory": {"model": "wide", "optim": "adamw_torch_fused", "learning_rate": 1e-4, "eval_strategy": "no"},
}


def save_models(folder):
    save_tiny_model(folder / "untied")
    save_numerate_model(folder / "numerate")
    save_chatty_model(folder / "chatty")
    save_tiny_model(folder / "wide", hidden_size=256, intermediate_size=1024, num_hidden_layers=3)
    save_tiny_model(folder / "tied", model_type="llama", tied=True)
    save_tiny_model(folder / "other", model_type="llama", tied=True, seed=1)
    save_tiny_model(folder / "capped", model_type="gemma2", tied=True, final_logit_softcapping=2.0)
    adapter = get_peft_model(tiny_model().from_pretrained(folder / "tied"), lora())
    nudge(adapter, seed=1)
    adapter.save_pretrained(folder / "adapter")


def scenario_trainer(name, models, output, ranks, **changes):
    if name in ONLINE_SCENARIOS:
        split = {"gradient_accumulation_steps": 4 // ranks, "steps_per_generation": 8 // ranks}
        settings = {"model": "numerate"} | ONLINE | split | ONLINE_SCENARIOS[name] | changes
        if settings.get("use_vllm"):  # The tests' own process serves.
            settings |= {"vllm_server_base_url": (models / "url").read_text(), "sampler": {"model": "m"}}
        return online_trainer(output, **settings | {"model": str(models / settings["model"])})
    settings = COMMON | SCENARIOS[name] | changes
    for role in ("model", "ref_model"):
        if role in settings:
            settings[role] = str(models / settings[role])
    rows = settings.pop("rows", None)
    return make_trainer(
        output,
        rows or ROWS,
        peft_config=lora() if settings.pop("peft", False) else None,
        eval_dataset=rows or make_rows(5, seed=3),
        **{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4 // ranks} | settings,
    )
