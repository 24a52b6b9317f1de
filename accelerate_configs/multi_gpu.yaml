# DDP: a whole model on each GPU. Set their number with --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 1
num_processes: 8
dynamo_backend: "no"
