# Online training, for accelerate_configs/zero3_lora.yaml, with a vLLM server that can read output_dir.
# docs/scale.md says how to start both. Give --dataset_name. These settings have never run on a GPU.
model_name_or_path: Qwen/Qwen3-32B
output_dir: outputs/qwen3-32b-online

use_peft: true
lora_r: 32
lora_alpha: 32
lora_dropout: 0.0
lora_target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]

use_vllm: true
vllm_mode: server
sampler: {batch_size: 256}  # Requests in flight. The server samples the next batch while this one trains.

learning_rate: 5.0e-5
per_device_train_batch_size: 2
steps_per_generation: 8

logging_steps: 1
save_steps: 16
save_total_limit: 2
