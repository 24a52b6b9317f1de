# One round, for accelerate_configs/zero3_lora.yaml. Give guided rollouts as --dataset_name.
# The trainer's defaults are the method: the critic's reward, credit for the final number, and the KL term.
# The learning rate is the published scripts', and is not tuned. They also have --lora_dropout 0.1.
# For a later round, pass the last round's output_dir as --model_name_or_path, and a new --output_dir.
model_name_or_path: Qwen/Qwen3-32B
output_dir: outputs/qwen3-32b

use_peft: true
lora_r: 32
lora_alpha: 32
lora_dropout: 0.0
lora_target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]

max_length: 4096

learning_rate: 3.0e-5
per_device_train_batch_size: 4
activation_checkpointing: true

logging_steps: 1
save_steps: 20
save_total_limit: 2
