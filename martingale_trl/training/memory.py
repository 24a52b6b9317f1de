"""The memory that training and sampling take on one GPU, computed from a model's config."""

import math
from dataclasses import dataclass

from peft import PeftConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import device, nn
from transformers import AutoModelForCausalLM, PreTrainedConfig

from martingale_trl.backends.vllm_backend import largest_split
from martingale_trl.errors import MartingaleError
from martingale_trl.hardware import Strategy
from martingale_trl.training.models import refuse_unmatched_targets
from martingale_trl.training.online_config import OnlineMartingaleConfig, longest_rollout, sampler_backend

GIB = 2**30
# An allowance for the CUDA context, NCCL and the allocator's gaps, none of which are tensors.
USABLE_SHARE = 0.85
# DeepSpeed's defaults, in elements
_REDUCE_BUCKET = 5e8
_MAX_LIVE_PARAMETERS = 1e9
_SUB_GROUP = 1e9
_HEAD_TILE_TOKENS = 4096
_NODE_GPUS = 8  # Tensor parallelism is slow between machines.


@dataclass(frozen=True)
class ModelShape:
    hidden: int
    mlp: int
    query: int
    key: int
    head_size: int
    heads: int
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
    is_stored_quantized: bool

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
            heads=heads,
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
            is_stored_quantized=bool(getattr(config, "quantization_config", None)),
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
    """Bytes that a colocated vLLM takes."""
    sampler_sleeps: bool = False


@dataclass(frozen=True)
class Sampler:
    """One that keeps bf16 weights and a bf16 cache."""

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


def colocated_sampler(model: ModelShape, args: OnlineMartingaleConfig, ranks: int) -> Sampler:
    options = sampler_backend(args).get("backend_options", {})
    engine = options.get("engine_args") or {}
    size = args.vllm_tensor_parallel_size or engine.get("tensor_parallel_size")
    if engine.get("tensor_parallel_size", size) != size:
        raise MartingaleError("vllm_tensor_parallel_size differs from that in engine_args. Give only one.")
    size = size or largest_split(math.gcd(model.heads, ranks), _NODE_GPUS)
    if model.heads % size or (ranks > 1 and ranks % size):
        raise MartingaleError(
            f"vLLM's tensor_parallel_size is {size}, which must divide both the {ranks} rank(s) and the "
            f"model's {model.heads} attention heads. Leave it unset."
        )
    share = engine.get("gpu_memory_utilization") or options.get("gpu_memory_utilization")
    is_quantized = model.is_stored_quantized or engine.get("quantization")
    return Sampler(
        gpus=size,
        max_length=max(engine.get("max_model_len") or 0, 0) or longest_rollout(args),
        share=share or args.vllm_gpu_memory_utilization,
        quantized_bits=4 if is_quantized else None,  # The fewest, so that no model that fits is refused.
    )


def plan_sampler(model: ModelShape, sampler: Sampler, gpu_gib: float) -> SamplerPlan:
    weights: float = 2 * (model.frozen + model.trained)
    if sampler.quantized_bits:
        weights += model.quantizable * (sampler.quantized_bits / 8 + 4 / 64 - 2)
    # Keys and values. With more GPUs than key heads, each GPU still holds one.
    cache = 2 * 2 * model.layers * max(model.key / sampler.gpus, model.head_size) * sampler.max_length / GIB
    weights_gib = weights / sampler.gpus / GIB
    room = gpu_gib * min(sampler.share or 1, USABLE_SHARE) - weights_gib
    return SamplerPlan(sampler.gpus, weights_gib, cache, max(int(room / cache), 0))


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
        freed = kept + parts["working"] if setup.sampler_sleeps else 0
        parts["sampler"] = max(0, setup.sampler_share - freed)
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
