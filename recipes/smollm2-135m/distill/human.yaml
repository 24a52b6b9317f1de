# An entrenched "human" for the two-agent studies on a CPU. It is also readable with `--readout self_report`.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: outputs/smollm2-135m/human

generator: templated
bias: entrenched
questions: synthetic
examples:
  max_questions: 96

# Every prompt token costs CPU time, and the examples teach the format, so the prompts need not.
prompt:
  template: "{question}"
conversation:
  turns: 3
  reply_template: "{message}"
  cue: Think again.
  leaning_template: "{question}\nYou start at P = {lean}"

training:
  lora_r: 16
  lora_alpha: 32
  learning_rate: 1.0e-3
  warmup_steps: 4
  num_train_epochs: 1
  per_device_train_batch_size: 1
  activation_checkpointing: false

evaluation:
  max_questions: 40
  baseline: false  # The untuned model states no probability.
sampling:
  temperature: 0.7
  max_new_tokens: 32
policy:
  batch_size: 64
