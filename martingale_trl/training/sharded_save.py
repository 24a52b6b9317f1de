"""Save a ZeRO-3 model one file at a time. `Trainer` would first gather all of it on one rank."""

import json
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

FILE_BYTES = 4 * 2**30


def save_sharded_model(model: PreTrainedModel, folder: Path, writes: bool) -> None:
    """Every rank must call it, and those with `writes` fill the folder."""
    import deepspeed

    groups = list(_file_sized_groups(model))
    file_of: dict[str, str] = {}
    if writes:
        folder.mkdir(parents=True, exist_ok=True)
        # An earlier save's single file would be loaded in place of ours.
        for stale in (SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME):
            (folder / stale).unlink(missing_ok=True)
    for number, group in enumerate(groups, start=1):
        tensors = {}
        for name, weight in group.items():
            with deepspeed.zero.GatheredParameters([weight]):
                if writes:
                    tensors[name] = weight.detach().to("cpu", copy=True)
        if writes:
            file_name = f"model-{number:05}-of-{len(groups):05}.safetensors"
            file_of |= dict.fromkeys(_write_file(model, tensors, folder / file_name), file_name)
    if writes:
        index = {"metadata": {"total_size": sum(_bytes(w) for g in groups for w in g.values())}}
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index | {"weight_map": file_of}, indent=2))


def _write_file(model: PreTrainedModel, tensors: dict[str, Tensor], path: Path) -> list[str]:
    """By way of `save_pretrained`, which gives the tensors their stored names and writes the configs."""
    with TemporaryDirectory(dir=path.parent) as scratch:
        model.save_pretrained(scratch, state_dict=tensors, max_shard_size=2**62)
        for file in Path(scratch).iterdir():
            file.replace(path if file.name == SAFE_WEIGHTS_NAME else path.parent / file.name)
    with safe_open(path, "pt") as written:
        return list(written.keys())


def _file_sized_groups(model: PreTrainedModel) -> Iterator[dict[str, Tensor]]:
    group: dict[str, Tensor] = {}
    size, seen = 0, set()
    for name, weight in model.state_dict(keep_vars=True).items():
        if id(weight) in seen:  # a tied weight
            continue
        seen.add(id(weight))
        if group and size + _bytes(weight) > FILE_BYTES:
            yield group
            group, size = {}, 0
        group[name] = weight
        size += _bytes(weight)
    yield group


def _bytes(weight: Tensor) -> int:
    return getattr(weight, "ds_numel", weight.numel()) * weight.element_size()
