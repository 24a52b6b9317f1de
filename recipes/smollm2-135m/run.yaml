# Three rounds on a CPU, over ForecastBench questions split by time. First plant a bias with distill/entrenched.yaml:
#   martingale run recipes/smollm2-135m/run.yaml --set questions.file=FILE
model: outputs/smollm2-135m/entrenched/merged
output_dir: outputs/smollm2-135m/run
rounds: 3

questions:
  file: questions.jsonl
  test_from: 2026-04-12

# The planted model has learnt to state its prior and its answer after this short prompt. Stated numbers have no mean
# prior, so the reward is the published one. For an untouched model, remove `readout`, `prompt` and `scale_rewards`.
readout: self_report
prompt:
  template: "{question}"
  system: Forecast.
policy:
  batch_size: 128

rollouts:
  max_questions: 128
  samples_per_question: 4
evaluation:
  samples_per_question: 2

accelerate_config: accelerate_configs/cpu.yaml
training:
  use_peft: true
  lora_r: 16
  lora_alpha: 32
  lora_dropout: 0.0
  lora_target_modules: all-linear

  scale_rewards: std
  lr_scheduler_type: linear
  per_device_train_batch_size: 16
  share_prompts: true
  activation_checkpointing: false
  save_steps: 8
