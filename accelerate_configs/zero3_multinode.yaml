# ZeRO-3 over several nodes, with one launcher on each: see recipes/qwen3-32b/train.slurm.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: true
  offload_optimizer_device: none
  offload_param_device: none
  # Both come from the recipe.
  gradient_accumulation_steps: auto
  gradient_clipping: auto
  deepspeed_multinode_launcher: standard
rdzv_backend: static
same_network: true
mixed_precision: bf16
num_machines: 2
num_processes: 16
dynamo_backend: "no"
