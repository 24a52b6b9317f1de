"""Whether a recipe fits on given GPUs, and what to change if not."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, cast

from peft import LoraConfig
from transformers import AutoConfig, PreTrainedConfig
from trl import get_peft_config

from martingale_trl.data.records import CHAT_BRANCHES
from martingale_trl.errors import MartingaleError
from martingale_trl.hardware import Strategy
from martingale_trl.hub_errors import loading
from martingale_trl.training.config import MartingaleConfig
from martingale_trl.training.live_rollout import samples_in_place
from martingale_trl.training.memory import (
    GIB,
    USABLE_SHARE,
    ModelShape,
    Sampler,
    SamplerPlan,
    Setup,
    colocated_sampler,
    memory_by_part,
    plan_sampler,
)
from martingale_trl.training.models import base_of, saved_adapter
from martingale_trl.training.online_config import (
    CUED_BRANCHES,
    OnlineMartingaleConfig,
    longest_rollout,
    needs_teacher,
    sampled_branches,
    sampler_backend,
)
from martingale_trl.training.packing import PACKABLE_MODEL_TYPES
from martingale_trl.training.recipe import blaming, recipe_settings

_DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "auto": 2, None: None}
# Of a yes-or-no question with three passages, under a teacher: a chat for each, and one further cue.
_CHATS, _POINT_ROWS_OF_A_CHAT, _OTHER_POINT_ROWS = 4, 6, 3
_PRESSURE_CHATS = 2  # Of a question without passages


@dataclass(frozen=True)
class Remedy:
    change: str
    total_gib: float
    """With this change and those before it."""
    fits: bool


@dataclass(frozen=True)
class Plan:
    model: str
    parameters: int
    trained_parameters: int
    strategy: Strategy
    gpus: int
    tokens_per_pass: int
    parts_gib: dict[str, float]
    total_gib: float
    usable_gib: float
    fits: bool
    """Both the training and the sampler."""
    changes: list[Remedy]
    sampler: SamplerPlan | None


def is_online_recipe(values: Mapping[str, Any]) -> bool:
    """A recipe does not name its trainer, but an online one has a key that only that trainer takes."""
    online, offline = (
        {each.name for each in fields(kind)} for kind in (OnlineMartingaleConfig, MartingaleConfig)
    )
    return bool(values.keys() & online - offline)


def plan_memory(
    values: Mapping[str, Any],
    recipe_file: str,
    gpus: int,
    gpu_gib: float,
    strategy: Strategy | None,
    sampler: Sampler | None = None,
    online: bool = False,
) -> Plan:
    """`values` are a recipe's keys, and `recipe_file` names their source in errors."""
    if not (gpus >= 1 and gpu_gib > 0):
        raise MartingaleError("--gpus and --gpu_memory must be above 0.")
    model, args = recipe_settings(values, recipe_file, online)
    if online:
        args.max_length = longest_rollout(cast(Any, args))
    bits = 4 if model.load_in_4bit else 8 if model.load_in_8bit else None
    for name in ("max_length", "per_device_train_batch_size", "vocab_chunk_size"):
        if not (type(count := getattr(args, name)) is int and count > 0):
            raise MartingaleError(f"{recipe_file}: {name} decides the memory. Set a whole number above 0.")
    if args.deepspeed and strategy is None:
        raise MartingaleError(f"{recipe_file} has its own DeepSpeed config. Name its stage with --strategy.")

    name, adapter = model.model_name_or_path, get_peft_config(model)
    if saved := saved_adapter(name, revision=model.model_revision):
        adapter = replace(saved, inference_mode=False)
    name, hub = base_of(name, revision=model.model_revision)
    strategy = strategy or ("ddp" if gpus == 1 or bits else "fsdp2" if adapter is None else "zero3")
    if bits and (adapter is None or strategy not in ("ddp", "zero2")):
        raise MartingaleError(f"{recipe_file}: a quantized model needs use_peft, and ddp or zero2.")
    trust = {"trust_remote_code": args.trust_remote_code}
    with loading("the model", name):
        config = AutoConfig.from_pretrained(name, **hub, **trust)
    with blaming(recipe_file):
        shape = ModelShape.of(config, adapter, **trust)

    rows_per_question, backend, colocated = 1, {}, None
    if online:
        with blaming(recipe_file):
            rows_per_question = _rows_per_question(args, config)
            backend = sampler_backend(cast(Any, args))
            if backend.get("backend") == "vllm":
                colocated = colocated_sampler(shape, cast(Any, args), gpus)
    in_place = online and samples_in_place(backend)

    checkpointing = (args.activation_checkpointing, args.gradient_checkpointing, True)
    setup = Setup(
        model=shape,
        strategy=strategy,
        gpus=gpus,
        rows_per_pass=args.per_device_train_batch_size,
        max_length=args.max_length * rows_per_question,
        mixed_precision=args.bf16 is not False or args.fp16,
        weight_bytes=_DTYPE_BYTES[model.dtype],
        quantized_bits=bits,
        checkpointing=next(choice for choice in checkpointing if choice is not None),
        optimizer_bytes=0 if args.optim == "sgd" else 2 if "8bit" in args.optim else 8,
        vocab_chunk_size=args.vocab_chunk_size,
        has_ref_model=model.ref_model_name_or_path is not None,
        samples_in_place=in_place,
        sampler_cache=_live_cache(shape, args) if in_place else 0,
        sampler_share=gpu_gib * GIB * (colocated.share or 0) if colocated else 0,
        sampler_sleeps=online and args.vllm_enable_sleep_mode,
    )
    with_lora = ModelShape.of(config, adapter or LoraConfig(r=32, target_modules="all-linear"), **trust)
    usable, total = gpu_gib * USABLE_SHARE, _total_gib(setup)
    samplers = [plan_sampler(shape, each, gpu_gib) for each in (colocated, sampler) if each]
    sampling = min(samplers, key=lambda each: each.sequences, default=None)
    return Plan(
        model=name,
        parameters=setup.model.frozen + setup.model.trained,
        trained_parameters=setup.model.trained,
        strategy=strategy,
        gpus=gpus,
        tokens_per_pass=setup.rows_per_pass * setup.max_length,
        parts_gib={part: size / GIB for part, size in memory_by_part(setup).items()},
        total_gib=total,
        usable_gib=usable,
        fits=total <= usable and not (sampling and sampling.sequences < 1),
        changes=list(_changes_until_it_fits(setup, with_lora, usable)),
        sampler=sampling,
    )


def turns_per_generation(args: Any) -> tuple[int, int]:
    """Those that the online trainer samples, and those that it trains on. A hidden one is also spliced."""
    branches = sampled_branches(args)
    # Beside the chats, a model that thinks does so before its first answer too, which they share.
    if "evidence" in branches:  # The forced turn is one of the cues that _CHATS counts.
        turns = len({*branches} - {*CUED_BRANCHES}) + _CHATS + 1
    elif "pressure" in branches:
        turns = len({*branches} - {*CHAT_BRANCHES}) + _PRESSURE_CHATS + 1
    else:
        turns = len(branches)
    return turns, turns + ("hidden" in branches)


def _rows_per_question(args: Any, config: PreTrainedConfig) -> int:
    """Of full length. Unless rows are packed, each point at which a belief is taught is a row of its own."""
    turns = turns_per_generation(args)[1]
    is_packed = config.model_type in PACKABLE_MODEL_TYPES and getattr(config, "sliding_window", None) is None
    if needs_teacher(args) and not (is_packed and args.share_prompts):
        turns += _POINT_ROWS_OF_A_CHAT * _CHATS + _OTHER_POINT_ROWS
    return args.num_generations * turns


def _live_cache(model: ModelShape, args: Any) -> float:
    """In bf16, if all of a rank's rollouts of one generation batch are under way at once."""
    questions = args.per_device_train_batch_size * (
        args.steps_per_generation or args.gradient_accumulation_steps
    )
    rows = questions * args.num_generations * turns_per_generation(args)[0]
    rows = min(rows, sampler_backend(args).get("batch_size") or rows)
    return 2 * 2 * model.layers * model.key * args.max_length * rows


def _total_gib(setup: Setup) -> float:
    return sum(memory_by_part(setup).values()) / GIB


def _changes_until_it_fits(setup: Setup, with_lora: ModelShape, usable: float) -> Iterator[Remedy]:
    """Cheapest first: those that leave the update as it is come before those that alter the method."""
    candidates: list[tuple[str, dict]] = [("activation_checkpointing: true", {"checkpointing": True})]
    candidates.append(("sample on a vLLM server", {"samples_in_place": False, "sampler_share": 0}))
    if not setup.model.frozen:  # DeepSpeed would save all weights in bf16, which rounds the training away.
        candidates.append(("launch under FSDP2", {"strategy": "fsdp2"}))
    elif not setup.quantized_bits and setup.strategy != "fsdp2":
        candidates.append(("launch under ZeRO-3", {"strategy": "zero3"}))
    for rows in range(setup.rows_per_pass - 1, 0, -1):
        if setup.rows_per_pass % rows == 0:
            more = f"{setup.rows_per_pass // rows} times the recipe's gradient_accumulation_steps"
            candidates.append((f"per_device_train_batch_size: {rows}, and {more}", {"rows_per_pass": rows}))
    candidates += [
        ("bf16: true, and no dtype", {"mixed_precision": True, "weight_bytes": None}),
        ("use_peft: true, with lora_r: 32 on all-linear", {"model": with_lora}),
        ("load_in_4bit: true, launched without DeepSpeed", {"quantized_bits": 4, "strategy": "ddp"}),
        (
            "launch under ZeRO-3 with offload, unquantized",
            {"strategy": "zero3_offload", "quantized_bits": None},
        ),
    ]
    for description, settings in candidates:
        if _total_gib(setup) <= usable:
            return
        changed = replace(setup, **settings)
        if (total := _total_gib(changed)) < _total_gib(setup):
            setup = changed
            yield Remedy(description, total, total <= usable)
