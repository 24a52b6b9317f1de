# ZeRO-3 with weights and optimiser state in host memory. Slower, for when nothing else fits.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: true
  offload_optimizer_device: cpu
  offload_param_device: cpu
  # Both come from the recipe.
  gradient_accumulation_steps: auto
  gradient_clipping: auto
mixed_precision: bf16
num_machines: 1
num_processes: 8
dynamo_backend: "no"
