# Three rounds on one machine with 8 GPUs, with guided measurement and no judge. vLLM samples and ZeRO-3 trains, in
# turn. This file has never run on a GPU, and its learning rate is not tuned: begin with --dry_run.
#   martingale run recipes/qwen3-32b/run.yaml --set questions.file=FILE
model: Qwen/Qwen3-32B
output_dir: outputs/qwen3-32b-run
rounds: 3

questions:
  file: questions.jsonl

policy:
  backend: vllm
  backend_options:
    engine_args: {tensor_parallel_size: 8, max_model_len: 4096}

rollouts:
  max_questions: 300
  samples_per_question: 1  # That is 10 rows: own and forced in both option orders, and pressure.
evaluation:
  max_questions: 300

accelerate_config: accelerate_configs/zero3.yaml
training:
  bf16: true
  use_peft: true
  lora_r: 32
  lora_alpha: 32
  lora_dropout: 0.0
  lora_target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]

  learning_rate: 3.0e-5
  per_device_train_batch_size: 4
  activation_checkpointing: true
