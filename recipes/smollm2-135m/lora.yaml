# One round on a CPU. Give guided rollouts as --dataset_name, and the model that wrote them.
# The trainer's defaults are the method: the critic's reward, credit for the final number, and the KL term.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: outputs/smollm2-135m

use_peft: true
lora_r: 16
lora_alpha: 32
lora_dropout: 0.0
lora_target_modules: all-linear

learning_rate: 1.0e-4
lr_scheduler_type: linear
per_device_train_batch_size: 8
share_prompts: true
activation_checkpointing: false

logging_steps: 2
save_steps: 20
save_total_limit: 2
