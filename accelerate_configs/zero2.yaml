# ZeRO-2: whole weights on each GPU; gradients and optimiser state are sharded.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 2
  offload_optimizer_device: none
  offload_param_device: none
  # Both come from the recipe.
  gradient_accumulation_steps: auto
  gradient_clipping: auto
mixed_precision: bf16
num_machines: 1
num_processes: 8
dynamo_backend: "no"
