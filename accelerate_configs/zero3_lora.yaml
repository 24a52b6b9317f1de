# ZeRO-3 for LoRA on a model of about 32B. Launch from the repository's root, where the JSON's path starts.
# The JSON keeps every weight of under 1e6 elements whole on each GPU. At Qwen3-32B and r = 32 that is the
# whole adapter (the largest matrix has 819,200; 0.5 GiB in all), so only the frozen weights are gathered.
# It fetches 5e8 elements ahead, which is one layer (4.9e8). DeepSpeed's 5e7 is less than one MLP matrix.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  deepspeed_config_file: accelerate_configs/zero3_lora.json
  zero3_init_flag: true
num_machines: 1
num_processes: 8
dynamo_backend: "no"
