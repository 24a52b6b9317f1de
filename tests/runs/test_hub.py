import json
import shutil
from dataclasses import replace

import pytest
import torch
from huggingface_hub import HfApi, ModelCard
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from martingale_trl.errors import MartingaleError
from martingale_trl.runs.publishing.hub import check_hub, push_model
from martingale_trl.runs.run_config import HubSettings
from martingale_trl.stats.score import score_records
from tests.beliefs import simulated_run
from tests.runs.fake_hub import TOKEN, Repo, serving_hub
from tests.tiny import save_tiny_model, tiny_model, tiny_tokenizer
from tests.training.guided_model import online_trainer, save_numerate_model
from tests.training.helpers import lora, make_trainer

BEFORE, AFTER = simulated_run(0.5, seed=0, questions=60), simulated_run(0.1, seed=1, questions=60)
SETTINGS = HubSettings("me/calm")
TOKENS = torch.tensor([[5, 6, 7, 8]])


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    with serving_hub(monkeypatch) as hub:
        monkeypatch.setattr("transformers.utils.hub._hf_api", HfApi(endpoint=hub.url))
        yield hub


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A local base model, the folder of an adapter that is full of things to keep private, and its logits."""
    root = tmp_path_factory.mktemp("private-place")
    base = save_tiny_model(root / "base")
    trainer = make_trainer(root / "adapter", model=base, peft_config=lora(), save_strategy="epoch")
    trainer.train()
    trainer.save_model()
    for name in ("rollouts.jsonl", "notes.json", ".env"):
        (root / "adapter" / name).write_text("Will event 1 happen? sk-SECRET")
    return base, root / "adapter", trainer.model.eval()(TOKENS).logits


def push(folder, settings=SETTINGS, **options):
    return push_model(settings, folder, **{"base_model": "org/base"} | options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_push_sends_a_working_adapter_and_a_card_and_nothing_private(hub, trained, tmp_path):
    base, folder, logits = trained
    method = {"reward_mode": "brier", "readout": "a|<b>", "system_prompt": "sk-SECRET", "output_dir": base}
    rollouts = {"test.jsonl": folder / "rollouts.jsonl"}
    url = push(folder, base_model=base, before_and_after=(BEFORE, AFTER), method=method, rollouts=rollouts)

    repo = hub.repos["me/calm"]
    assert (url, repo.private, repo.commits) == (f"{hub.url}/me/calm", True, 1)
    assert set(repo.files) == {
        "README.md", "prior_against_update.png", "adapter_config.json", "adapter_model.safetensors",
        "tokenizer.json", "tokenizer_config.json", "chat_template.jinja",
    }  # fmt: skip
    for private in ("private-place", "SECRET", "Will event", TOKEN):
        assert private.encode() not in hub.received
    assert repo.files["prior_against_update.png"].startswith(b"\x89PNG")

    card = ModelCard(repo.files["README.md"].decode())
    assert (card.data.library_name, card.data.base_model) == ("peft", None)
    slopes = " | ".join(f"{score_records(run).slope:+.3f}" for run in (BEFORE, AFTER))
    for text in (f"(slope) | {slopes} |", "Verdict: improved", "| brier |", r"a\|\<b\>", r"Mean \|update\|"):
        assert text in card.text

    copy = hub.download("me/calm", tmp_path)
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), copy)
    torch.testing.assert_close(loaded(TOKENS).logits, logits)
    assert not torch.allclose(tiny_model()(TOKENS).logits, logits)
    chat = [{"role": "user", "content": "Well?"}]
    assert AutoTokenizer.from_pretrained(copy).apply_chat_template(
        chat
    ) == tiny_tokenizer().apply_chat_template(chat)


@pytest.mark.parametrize(
    ("stored", "revision"),
    [("org/base", None), (f"/home/x/hub/models--org--base/snapshots/{'a' * 40}", "a" * 40)],
)
def test_a_base_from_the_hub_is_named(hub, trained, tmp_path, stored, revision):
    folder = shutil.copytree(trained[1], tmp_path / "adapter")
    (folder / "_base_model").unlink(missing_ok=True)
    config = json.loads((folder / "adapter_config.json").read_text()) | {"base_model_name_or_path": stored}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    push(folder, base_model="someone/earlier-adapter")
    files = hub.repos["me/calm"].files
    sent = json.loads(files["adapter_config.json"])
    assert sent == config | {"base_model_name_or_path": "org/base", "revision": revision}
    card = ModelCard(files["README.md"].decode())
    assert card.data.base_model == "org/base"
    assert "was not evaluated" in card.text


def test_no_config_takes_an_absolute_path_along_whatever_its_key(hub, trained, tmp_path):
    folder = shutil.copytree(trained[1], tmp_path / "adapter")
    added = {"made_from": "/home/ann/data", "inner": {"folder": "/home/ann/my runs"}, "sep_token": "/think"}
    for name in ("adapter_config.json", "tokenizer_config.json"):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | added))
    push(folder, base_model="/home/ann/base")
    assert b"/home/ann" not in hub.received
    assert json.loads(hub.repos["me/calm"].files["tokenizer_config.json"])["sep_token"] == "/think"


def test_rollouts_go_when_asked_for(hub, trained):
    folder, settings = trained[1], replace(SETTINGS, push_rollouts=True)
    push(folder, settings, rollouts={"test.jsonl": folder / "rollouts.jsonl"})
    assert hub.repos["me/calm"].files["rollouts/test.jsonl"] == (folder / "rollouts.jsonl").read_bytes()
    with pytest.raises(MartingaleError, match="no rollouts"):
        push(folder, settings)


def test_a_full_model_in_shards_replaces_an_earlier_pushs_weights(hub, tmp_path):
    hub.repos["me/calm"] = Repo(private=True, files={"model.safetensors": b"old", "LICENSE": b"mine"})
    model, folder = tiny_model(seed=3), tmp_path / "full"
    model.save_pretrained(folder, max_shard_size="60KB")
    tiny_tokenizer().save_pretrained(folder)
    push(folder)
    copy = hub.download("me/calm", tmp_path / "copy")
    assert (copy / "LICENSE").read_text() == "mine"
    assert ModelCard.load(copy / "README.md").data.base_model == "org/base"
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(copy)(TOKENS).logits, model(TOKENS).logits
    )

    next(folder.glob("model-00002-*")).unlink()
    with pytest.raises(MartingaleError, match="has no model-00002"):
        push(folder)


@pytest.mark.parametrize(
    ("where", "status"), [("repos/create", 400), ("/large/", 403), ("/commit/", 500), ("/commit/", None)]
)
def test_a_failed_push_harms_nothing_and_can_be_repeated(hub, trained, where, status):
    folder = trained[1]
    local, hub.faults = contents(folder), {where: status}
    with pytest.raises(MartingaleError, match=r"Could not push to me/calm.*push again") as failure:
        push(folder)
    assert TOKEN not in str(failure.value)
    assert contents(folder) == local
    assert not any(repo.files for repo in hub.repos.values())
    hub.faults = {}
    for _ in range(2):
        push(folder)
        assert hub.repos["me/calm"].commits == 1


@pytest.mark.parametrize(
    ("repo", "message"),
    [(Repo(private=False), "is public"), (Repo(True, {"model.safetensors": b"base"}), "holds a full model")],
)
def test_the_wrong_repository_is_left_alone(hub, trained, repo, message):
    hub.repos["me/calm"] = repo
    with pytest.raises(MartingaleError, match=message):
        push(trained[1])
    assert (repo.commits, hub.large_files) == (0, {})


def test_the_name_and_token_are_checked_before_any_work(hub, monkeypatch):
    with pytest.raises(MartingaleError, match="OWNER/NAME"):
        HubSettings("../me/a b")
    check_hub(SETTINGS)
    hub.role = "read"
    with pytest.raises(MartingaleError, match="may only read"):
        check_hub(SETTINGS)
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(MartingaleError, match=r"Cannot push to me/calm.*Invalid user token"):
        check_hub(SETTINGS)
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(MartingaleError, match="needs a token"):
        check_hub(SETTINGS)
    assert not hub.repos


@pytest.mark.parametrize(
    ("name", "repo", "message"),
    [
        ("you/calm", None, "only under me or Lab"),
        ("calm", Repo(private=False), "me/calm exists and is public"),
        ("me/calm", Repo(private=True, is_writable=False), "403"),
    ],
)
def test_a_push_that_would_be_refused_is_known_before_any_work(hub, name, repo, message):
    hub.repos = {"me/calm": repo} if repo else {}
    with pytest.raises(MartingaleError, match=message):
        check_hub(HubSettings(name))
    hub.repos = {"them/shared": Repo(private=True)}
    for allowed in ("lab/calm", "calm", "them/shared"):
        check_hub(HubSettings(allowed))
    assert list(hub.repos) == ["them/shared"]


@pytest.mark.parametrize(("where", "status"), [("repos/create", 429), ("/commit/", 502), ("/commit/", None)])
def test_a_push_outlasts_a_short_outage(hub, trained, where, status):
    hub.faults, hub.n_faults = {where: status}, 3
    push(trained[1])
    assert (hub.n_faults, hub.repos["me/calm"].commits) == (0, 1)


def test_weights_that_the_repository_ignores_are_no_success(hub, trained):
    hub.repos["me/calm"] = Repo(True, {".gitignore": b"adapter_model.safetensors"})
    with pytest.raises(MartingaleError, match="did not take adapter_model"):
        push(trained[1])


@pytest.mark.parametrize("during_training", [False, True])
def test_the_trainers_own_push_sends_the_trained_weights(hub, trained, tmp_path, during_training):
    base = trained[0]
    settings = {"push_to_hub": during_training, "hub_model_id": "me/own", "save_strategy": "epoch"}
    trainer = make_trainer(tmp_path / "out", model=base, peft_config=lora(), **settings)
    trainer.train()
    trainer.push_to_hub()
    copy = hub.download("me/own", tmp_path / "copy")
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), copy)
    torch.testing.assert_close(loaded(TOKENS).logits, trainer.model.eval()(TOKENS).logits)
    assert "martingale" in ModelCard.load(copy / "README.md").data.tags


def test_the_online_trainer_pushes_its_weights_and_no_question(hub, tmp_path):
    base = save_numerate_model(tmp_path / "base")
    settings = {"push_to_hub": True, "hub_model_id": "me/own", "save_strategy": "epoch"}
    trainer = online_trainer(tmp_path / "out", model=base, hub_strategy="checkpoint", **settings)
    trainer.train()
    trainer.push_to_hub()
    copy = hub.download("me/own", tmp_path / "copy")
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), copy)
    torch.testing.assert_close(loaded(TOKENS).logits, trainer.model.eval()(TOKENS).logits)
    assert not any(b"Day 1" in path.read_bytes() for path in copy.rglob("*") if path.is_file())


def test_the_trainers_own_push_sends_no_rollouts_and_no_token(hub, tmp_path):
    trainer = make_trainer(tmp_path, hub_model_id="me/own")
    (tmp_path / "rollouts.jsonl").write_text("{}")
    for push in (trainer.push_to_hub, lambda: make_trainer(tmp_path, push_to_hub=True)):
        with pytest.raises(MartingaleError, match=r"rollouts\.jsonl may hold"):
            push()
    with pytest.raises(MartingaleError, match="HF_TOKEN"):
        make_trainer(tmp_path, hub_token=TOKEN)
    assert not hub.repos
