# The planted model that ../run.yaml starts from. It sees only that run's training questions.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: outputs/smollm2-135m/entrenched

generator: templated
bias: entrenched
questions:
  file: questions.jsonl
  test_from: 2026-04-12
prompt:
  template: "{question}"
  system: Forecast.

training:
  lora_r: 16
  lora_alpha: 32
  learning_rate: 1.0e-3
  warmup_steps: 4
  num_train_epochs: 1
  per_device_train_batch_size: 8
  activation_checkpointing: false
  sft_options: {train_sampling_strategy: group_by_length}

evaluation:
  max_questions: 40
  baseline: false  # The untuned model states no probability.
sampling:
  max_new_tokens: 32
