# One round on a CPU, with 4 short samples a question. Give --dataset_name and --model_name_or_path.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: outputs/smollm2-135m

use_peft: true
lora_r: 16
lora_alpha: 32
lora_dropout: 0.0
lora_target_modules: all-linear

reward_mode: martingale
scale_rewards: std
# With credit on the prior too, the priors narrow.
answer_credit_tokens: 12
beta: 2.0

learning_rate: 1.0e-4
lr_scheduler_type: linear
per_device_train_batch_size: 32
share_prompts: true
activation_checkpointing: false

logging_steps: 2
save_steps: 20
save_total_limit: 2
