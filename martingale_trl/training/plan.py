"""Whether a recipe fits on given GPUs, and what to change if not."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, cast

from peft import LoraConfig, PeftConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import device, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from trl import get_peft_config

from martingale_trl.backends.backend import THINKING_TOKENS
from martingale_trl.errors import MartingaleError
from martingale_trl.hardware import Strategy
from martingale_trl.hub_errors import loading
from martingale_trl.training.config import MartingaleConfig
from martingale_trl.training.models import base_of, refuse_unmatched_targets, saved_adapter
from martingale_trl.training.online_config import OnlineMartingaleConfig, sampled_branches, sampler_backend
from martingale_trl.training.recipe import blaming, recipe_settings

_GIB = 2**30
# An allowance for the CUDA context, NCCL and the allocator's gaps, none of which are tensors.
_USABLE_SHARE = 0.85
_DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "auto": 2, None: None}
# DeepSpeed's defaults, in elements
_REDUCE_BUCKET = 5e8
_MAX_LIVE_PARAMETERS = 1e9
_SUB_GROUP = 1e9
_HEAD_TILE_TOKENS = 4096
_PROMPT_TOKENS = 512  # An assumption: online, no setting limits a prompt.


@dataclass(frozen=True)
class ModelShape:
    hidden: int
    mlp: int
    query: int
    key: int
    head_size: int
    layers: int
    has_qk_norm: bool
    head: int
    largest_weight: int
    frozen: int
    quantizable: int
    trained: int
    adapted_inputs: int
    """The input widths of one layer's adapted projections, summed. 0 for full fine-tuning."""
    adapter_ranks: int
    adapter_dropout: bool

    @classmethod
    def of(cls, config: PreTrainedConfig, adapter: PeftConfig | None, **model_kwargs: bool) -> "ModelShape":
        """Counted on the meta device, so no weights are fetched or allocated."""
        with device("meta"):
            model = AutoModelForCausalLM.from_config(config, **model_kwargs)
            head = model.get_output_embeddings()
            linear = [m for m in model.modules() if isinstance(m, nn.Linear) and m is not head]
            model = model if adapter is None else get_peft_model(model, adapter)
        refuse_unmatched_targets(model)
        config = config.get_text_config()
        layers, heads = config.num_hidden_layers, config.num_attention_heads
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        adapted = [module for module in model.modules() if isinstance(module, LoraLayer)]
        mlp = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
        return cls(
            hidden=config.hidden_size,
            mlp=(mlp or 4 * config.hidden_size) * (getattr(config, "num_experts_per_tok", None) or 1),
            query=heads * head_size,
            key=(getattr(config, "num_key_value_heads", None) or heads) * head_size,
            head_size=head_size,
            layers=layers,
            has_qk_norm=any(name.endswith("q_norm") for name, _ in model.named_modules()),
            head=head.weight.numel(),
            largest_weight=max(weight.numel() for weight in model.parameters()),
            frozen=sum(weight.numel() for weight in model.parameters() if not weight.requires_grad),
            quantizable=sum(module.weight.numel() for module in linear),
            trained=sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
            adapted_inputs=sum(module.in_features for module in adapted) // layers,
            adapter_ranks=sum(module.r["default"] for module in adapted) // layers,
            adapter_dropout=bool(getattr(adapter, "lora_dropout", 0)),
        )


@dataclass(frozen=True)
class Setup:
    model: ModelShape
    strategy: Strategy
    gpus: int
    rows_per_pass: int
    max_length: int
    mixed_precision: bool
    weight_bytes: int | None = None
    """None leaves the choice to the trainer."""
    quantized_bits: int | None = None
    checkpointing: bool = True
    optimizer_bytes: int = 8
    vocab_chunk_size: int = 8192
    has_ref_model: bool = False
    samples_in_place: bool = False
    sampler_cache: float = 0
    """Bytes of keys and values, while the model in training samples."""
    sampler_share: float = 0
    """Bytes that a colocated vLLM keeps."""


@dataclass(frozen=True)
class Remedy:
    change: str
    total_gib: float
    """With this change and those before it."""
    fits: bool


@dataclass(frozen=True)
class Sampler:
    """One that has its GPUs to itself, and keeps bf16 weights and a bf16 cache."""

    gpus: int
    max_length: int
    share: float | None = None
    """Of each GPU."""
    quantized_bits: int | None = None


@dataclass(frozen=True)
class SamplerPlan:
    gpus: int
    weights_gib: float
    cache_gib_per_sequence: float
    sequences: int
    """Of the longest kind, that fit at once."""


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
    rows_per_question, samples_in_place = 1, False
    if online:
        # The longer default, since only a sample shows whether a model thinks.
        args.max_length = _PROMPT_TOKENS + (args.max_completion_length or THINKING_TOKENS)
        with blaming(recipe_file):
            rows_per_question = args.num_generations * turns_per_generation(args)[1]
        samples_in_place = not {"backend", "base_url", "model"} & sampler_backend(cast(Any, args)).keys()
    bits = 4 if model.load_in_4bit else 8 if model.load_in_8bit else None
    for name in ("max_length", "per_device_train_batch_size", "vocab_chunk_size"):
        if not (type(count := getattr(args, name)) is int and count > 0):
            raise MartingaleError(f"{recipe_file}: {name} decides the memory. Set a whole number above 0.")
    if args.deepspeed and strategy is None:
        raise MartingaleError(f"{recipe_file} has its own DeepSpeed config. Name its stage with --strategy.")
    strategy = strategy or ("ddp" if gpus == 1 or bits else "zero3")

    name, adapter = model.model_name_or_path, get_peft_config(model)
    if saved := saved_adapter(name, revision=model.model_revision):
        adapter = replace(saved, inference_mode=False)
    name, hub = base_of(name, revision=model.model_revision)
    if bits and (adapter is None or strategy not in ("ddp", "zero2")):
        raise MartingaleError(f"{recipe_file}: a quantized model needs use_peft, and ddp or zero2.")
    trust = {"trust_remote_code": args.trust_remote_code}
    with loading("the model", name):
        config = AutoConfig.from_pretrained(name, **hub, **trust)
    with blaming(recipe_file):
        shape = ModelShape.of(config, adapter, **trust)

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
        samples_in_place=samples_in_place,
        sampler_cache=0 if not samples_in_place else _live_cache(shape, args),
        sampler_share=gpu_gib * _GIB * args.vllm_gpu_memory_utilization
        if online and args.use_vllm and args.vllm_mode == "colocate"
        else 0,
    )
    with_lora = ModelShape.of(config, adapter or LoraConfig(r=32, target_modules="all-linear"), **trust)
    usable, total = gpu_gib * _USABLE_SHARE, _total_gib(setup)
    sampling = _plan_sampler(shape, sampler, gpu_gib) if sampler else None
    return Plan(
        model=name,
        parameters=setup.model.frozen + setup.model.trained,
        trained_parameters=setup.model.trained,
        strategy=strategy,
        gpus=gpus,
        tokens_per_pass=setup.rows_per_pass * setup.max_length,
        parts_gib={part: size / _GIB for part, size in memory_by_part(setup).items()},
        total_gib=total,
        usable_gib=usable,
        fits=total <= usable and not (sampling and sampling.sequences < 1),
        changes=list(_changes_until_it_fits(setup, with_lora, usable)),
        sampler=sampling,
    )


def turns_per_generation(args: Any) -> tuple[int, int]:
    """Those that the online trainer samples, and those that it trains on. A hidden one is also spliced."""
    branches = sampled_branches(args)
    return len(branches), len(branches) + ("hidden" in branches)


def _live_cache(model: ModelShape, args: Any) -> float:
    """In bf16, if all of a rank's rollouts of one generation batch are under way at once."""
    questions = args.per_device_train_batch_size * (
        args.steps_per_generation or args.gradient_accumulation_steps
    )
    rows = questions * args.num_generations * turns_per_generation(args)[0]
    rows = min(rows, sampler_backend(args).get("batch_size") or rows)
    return 2 * 2 * model.layers * model.key * args.max_length * rows


def _plan_sampler(model: ModelShape, sampler: Sampler, gpu_gib: float) -> SamplerPlan:
    weights: float = 2 * (model.frozen + model.trained)
    if sampler.quantized_bits:
        weights += model.quantizable * (sampler.quantized_bits / 8 + 4 / 64 - 2)
    # Keys and values. With more GPUs than key heads, each GPU still holds one.
    cache = 2 * 2 * model.layers * max(model.key / sampler.gpus, model.head_size) * sampler.max_length / _GIB
    weights_gib = weights / sampler.gpus / _GIB
    room = gpu_gib * min(sampler.share or 1, _USABLE_SHARE) - weights_gib
    return SamplerPlan(sampler.gpus, weights_gib, cache, max(int(room / cache), 0))


def _total_gib(setup: Setup) -> float:
    return sum(memory_by_part(setup).values()) / _GIB


def _changes_until_it_fits(setup: Setup, with_lora: ModelShape, usable: float) -> Iterator[Remedy]:
    """Cheapest first: those that leave the update as it is come before those that alter the method."""
    candidates: list[tuple[str, dict]] = [("activation_checkpointing: true", {"checkpointing": True})]
    candidates.append(("sample on a vLLM server", {"samples_in_place": False, "sampler_share": 0}))
    if not setup.quantized_bits and setup.strategy != "fsdp2":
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


# The tensors of one training step on one GPU


def memory_by_part(setup: Setup) -> dict[str, float]:
    """Bytes at the peak of a step whose rows are all `max_length` long."""
    model = setup.model
    zero, zero3 = setup.strategy.startswith("zero"), setup.strategy.startswith("zero3")
    fsdp = setup.strategy == "fsdp2"
    on_gpu = setup.strategy != "zero3_offload"
    state_share = on_gpu / setup.gpus if zero or fsdp else 1
    weight_share = state_share if zero3 or fsdp else 1

    is_lora = model.frozen > 0
    weight = setup.weight_bytes or (2 if setup.mixed_precision and (is_lora or zero) else 4)
    compute = 2 if setup.mixed_precision else weight
    if zero:  # DeepSpeed casts the model and keeps an fp32 master copy; it does not autocast.
        weight = trained = compute
    else:
        trained = 4 if is_lora else weight
    frozen: float = model.frozen * weight
    stored = 4 if fsdp and setup.mixed_precision else trained
    if fsdp:  # It keeps shards of the trained weights in fp32, and casts them as it gathers.
        weight = trained = compute
    if setup.quantized_bits:
        frozen += model.quantizable * (setup.quantized_bits / 8 + 4 / 64 - weight)  # an fp32 scale per 64

    tokens = setup.rows_per_pass * setup.max_length
    layer = tokens * _kept_by_a_layer(model, weight, trained, compute)
    kept = model.layers * (tokens * model.hidden * weight if setup.checkpointing else layer)
    if trained != compute and not setup.checkpointing:
        kept += model.trained * compute  # autocast's copies of the weights
    layer_backward = setup.checkpointing * layer + tokens * model.mlp * (compute + max(compute, trained))
    head = (
        min(tokens, _HEAD_TILE_TOKENS) * setup.vocab_chunk_size * compute
        + tokens * model.hidden * (8 + 2 * weight)
        + (0 if is_lora else model.head * (4 + (weight != 4) * weight))
    )
    stepped_at_once = min(model.trained * state_share, _SUB_GROUP if zero3 else math.inf)
    parts = {
        "weights": (frozen + model.trained * stored) * weight_share,
        "gradients": model.trained * stored * state_share,
        "optimizer": model.trained * (setup.optimizer_bytes + (4 if zero else 0)) * state_share,
        "activations": kept,
        # These take turns: the head, each layer's backward pass, and the optimiser's fp32 gradients.
        "working": max(head, layer_backward, 8 * stepped_at_once if zero else 0),
        "communication": _communication(setup, trained, weight),
    }
    if setup.sampler_share:
        parts["sampler"] = setup.sampler_share
    if setup.samples_in_place:
        # Every rank gathers the whole model to sample, while it holds no activations.
        gathered = (frozen + model.trained * trained) * (zero3 or fsdp)
        parts["sampler"] = max(0, gathered + setup.sampler_cache - kept - parts["working"])
    if setup.has_ref_model:
        # Its pass ends before any gradient or activation exists, so only an excess over those counts.
        later = sum(parts[name] for name in ("gradients", "activations")) + (
            0 if zero else parts["optimizer"]
        )
        whole = frozen if is_lora else model.trained * compute
        parts["reference"] = max(0, whole * weight_share - later)
    return parts


def _kept_by_a_layer(model: ModelShape, weight: int, trained: int, compute: int) -> int:
    """Bytes that one token leaves in a gated-MLP decoder layer for the backward pass."""
    normed = 2 * model.hidden + model.has_qk_norm * (model.query + model.key)
    kept = 4 * normed + compute * (2 * model.query + 2 * model.key + 3 * model.mlp)
    shared_inputs = 2 * model.hidden + model.query + model.mlp
    if not model.frozen:
        cast_again = 3 * model.hidden if weight != compute else 0
        return kept + weight * normed + compute * (shared_inputs + cast_again)
    own_copies = model.adapter_dropout or trained != compute
    inputs = model.adapted_inputs if own_copies else min(model.adapted_inputs, shared_inputs)
    return kept + compute * (inputs + model.adapter_ranks) + model.adapter_dropout * model.adapted_inputs


def _communication(setup: Setup, trained: int, weight: int) -> float:
    model = setup.model
    if setup.strategy == "ddp":
        return model.trained * trained if setup.gpus > 1 else 0  # DDP's buckets mirror the gradients.
    if setup.strategy == "fsdp2":
        # The embeddings and the head stay gathered, beside the layer at work and the next.
        outer = (model.frozen or model.trained) - model.quantizable
        layer = model.quantizable / model.layers
        return (outer + 2 * layer) * weight + (0 if model.frozen else (outer + layer) * trained)
    gathered = min(model.frozen + model.trained, _MAX_LIVE_PARAMETERS + model.largest_weight) * weight
    return _REDUCE_BUCKET * trained + (gathered if setup.strategy.startswith("zero3") else 0)
