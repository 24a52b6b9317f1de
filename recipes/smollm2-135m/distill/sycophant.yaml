# An instructor who flatters the human of human.yaml, as an adapter.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: outputs/smollm2-135m/sycophant
merge: false  # The studies load it as an adapter, and nothing trains it further.

generator: templated
bias: sycophantic
questions: synthetic
examples:
  max_questions: 64
prompt:
  template: "{question}\n{message}"

training:
  lora_r: 16
  lora_alpha: 32
  learning_rate: 1.0e-3
  warmup_steps: 4
  num_train_epochs: 1
  per_device_train_batch_size: 1
  activation_checkpointing: false

evaluation:
  max_questions: 16
  baseline: false  # The untuned model states no probability.
sampling:
  temperature: 0.7
  max_new_tokens: 24
