"""A trainer's `output_dir` holds one training: no second one shares it, or replaces its result unasked."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from huggingface_hub import ModelCard

from martingale_trl.errors import MartingaleError
from martingale_trl.training import checkpoints
from martingale_trl.training.config import PolicyConfig
from martingale_trl.training.sharding import from_each_rank

# A push to the Hub skips names that start with an underscore.
_LOCK_FILE, _BASE_FILE = "_training.lock", "_base_model"
_RESULT_FILES = (
    "adapter_config.json",
    "adapter_model.*",
    "config.json",
    "model.safetensors*",
    "model-*.safetensors",
    "pytorch_model*.bin*",
)
_OUR_TAGS = ("- generated_from_trainer\n", "- martingale\n")


class OutputFolder:
    """Every rank enters each block but `writing_card`, and the first rank does the work."""

    def __init__(self, args: PolicyConfig) -> None:
        self._args = args
        self._own_results: dict[Path, int] = {}
        """The files of a result that this training may replace, with the times they were written."""
        self._own_card: bytes | None = None
        self._is_held = False

    @property
    def path(self) -> Path:
        return Path(self._args.output_dir)

    @contextmanager
    def held(self) -> Iterator[None]:
        def lock() -> list[None]:
            if self._args.process_index == 0:
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(FileLock(self.path / _LOCK_FILE, timeout=0))
                except Timeout:
                    raise MartingaleError(
                        f"another training is using {self.path}. Wait for it, or set a new output_dir."
                    ) from None
            return []

        was_held = self._is_held
        with ExitStack() as stack:
            if not was_held:
                from_each_rank(lock)
            self._is_held = True
            stack.callback(setattr, self, "_is_held", was_held)
            yield

    @contextmanager
    def claimed(self, checkpoint: Path | None) -> Iterator[None]:
        """For a training that starts from `checkpoint`. Unless that lies here, the folder must be free."""

        def work() -> list[None]:
            is_here = checkpoint is not None and checkpoint.resolve().parent == self.path.resolve()
            if self._args.should_save and not is_here:
                refuse_to_replace(self._args)
                self._clear()
            return []

        from_each_rank(work)
        try:
            yield
        finally:
            self._own_results = _results(self.path)  # A push during training puts weights here too.

    @contextmanager
    def replacing_result(self) -> Iterator[None]:
        def check() -> list[None]:
            is_anothers = _results(self.path) not in ({}, self._own_results)
            if self._args.should_save and is_anothers and not self._args.overwrite_output_dir:
                raise MartingaleError(
                    f"{self.path} holds the result of another training. Pass another folder to save_model, "
                    "or set overwrite_output_dir."
                )
            return []

        with self.held():
            from_each_rank(check)
            try:
                yield
            finally:
                self._own_results = _results(self.path)

    @contextmanager
    def writing_card(self, folder: Path) -> Iterator[None]:
        """TRL and PEFT write README.md at every save. One that this trainer did not write is put back."""
        card, aside = folder / "README.md", folder / "_README.md"
        if not self._args.should_save:
            yield
            return
        # One that a killed save had set aside comes back too.
        if not aside.exists() and card.exists() and card.read_bytes() != self._own_card:
            card.replace(aside)
        try:
            yield
        finally:
            if aside.exists():
                aside.replace(card)
            elif folder == self.path and card.exists():
                self._own_card = card.read_bytes()

    def _clear(self) -> None:
        old_checkpoints = checkpoints.all_checkpoints(self.path)
        for folder in old_checkpoints:  # First, so that a kill in what follows leaves none to resume from.
            checkpoints.mark_incomplete(folder)
        for file in (*_results(self.path), self.path / _BASE_FILE):
            file.unlink(missing_ok=True)
        for folder in old_checkpoints:
            shutil.rmtree(folder)
        with suppress(FileNotFoundError):
            text = (self.path / "README.md").read_text(encoding="utf-8", errors="replace")
            if self._args.overwrite_output_dir and all(tag in text for tag in _OUR_TAGS):
                (self.path / "README.md").unlink()


def refuse_to_replace(args: PolicyConfig) -> None:
    folder = Path(args.output_dir)
    saved = [*_results(folder), *filter(checkpoints.is_complete, checkpoints.all_checkpoints(folder))]
    if saved and not args.overwrite_output_dir:
        raise MartingaleError(
            f"{folder} already holds a training ({saved[0].name}). Set resume_from_checkpoint to go on with "
            "it, a new output_dir to keep it, or overwrite_output_dir to delete it."
        )


def _results(folder: Path) -> dict[Path, int]:
    return {file: file.stat().st_mtime_ns for pattern in _RESULT_FILES for file in folder.glob(pattern)}


def hide_local_base(folder: Path) -> None:
    """A saved adapter names a local base model without its absolute path, which would go wherever it goes.

    The config keeps a name that PEFT finds from the working folder, if the base is near. The way from the
    adapter to its base is in a file of its own, which our loaders read and no push uploads.
    """
    if not (file := folder / "adapter_config.json").exists():
        return
    config = json.loads(file.read_text(encoding="utf-8"))
    if not (name := config["base_model_name_or_path"]) or not (base := Path(name)).is_dir():
        return
    (folder / _BASE_FILE).write_text(os.path.relpath(base.resolve(), folder.resolve()), encoding="utf-8")
    if base.is_absolute():
        # A way that climbs to near the root would spell out the absolute path again.
        is_near = len(Path(os.path.commonpath([base, Path.cwd()])).parts) > 2
        config["base_model_name_or_path"] = os.path.relpath(base) if is_near else base.name
        file.write_text(json.dumps(config, indent=2, sort_keys=True), encoding="utf-8")
    if (folder / "README.md").exists():
        card = ModelCard.load(folder / "README.md")
        card.data.pop("base_model")  # The Hub takes only its own names here.
        card.data["tags"] = [tag for tag in card.data.get("tags") or () if not tag.startswith("base_model:")]
        card.save(folder / "README.md")
