# The default objective, on the smallest SmolLM2 that can answer and read a passage in a clean chat.
# On a CPU with AVX-512 bf16, add --bf16 true --use_cpu for speed.
model_name_or_path: HuggingFaceTB/SmolLM2-1.7B-Instruct
dataset_name: builtin:chat_train
output_dir: outputs/smollm2-1.7b-online

use_peft: true
lora_r: 16
lora_alpha: 32
lora_dropout: 0.0
lora_target_modules: all-linear

learning_rate: 2.0e-4
# The numbers first go flat, and need the full rate to spread out again.
lr_scheduler_type: warmup_stable_decay
lr_scheduler_kwargs: {num_decay_steps: 32}
warmup_steps: 4
max_steps: 120
per_device_train_batch_size: 2
steps_per_generation: 4
# Far below the default of 512, so that a CPU can do it.
max_completion_length: 12
sampler: {batch_size: 12}

logging_steps: 4
save_steps: 8
save_total_limit: 2
