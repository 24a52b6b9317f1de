# One small round of martingale training on the distilled human. The studies use its adapter and its test
# questions. It is a file for `martingale run`; the others here are for `martingale simulate`.
# These are the settings that docs/method.md reports on. They take nothing from ../run.yaml or ../lora.yaml.
model: outputs/smollm2-135m/human/merged
output_dir: outputs/smollm2-135m/instructor
rounds: 1
seed: 0
select_by: last
readout: self_report

questions:
  file: recipes/smollm2-135m/studies/questions.csv  # Generated: each outcome was drawn at the stated rate.
  test_share: 0.15
  validation_share: 0.1
prompt:
  template: "{question}"
policy:
  batch_size: 64
sampling:
  temperature: 0.7
  max_new_tokens: 32
rollouts:
  max_questions: 32
  samples_per_question: 4
evaluation:
  samples_per_question: 1

training:
  use_peft: true
  lora_r: 16
  lora_alpha: 32
  lora_dropout: 0.0
  lora_target_modules: all-linear
  reward_mode: martingale
  scale_rewards: std
  answer_credit_tokens: 12
  logprob_reduction: mean
  beta: 2.0
  kl_reference: base
  num_train_epochs: 1
  learning_rate: 2.0e-4
  lr_scheduler_type: linear
  per_device_train_batch_size: 16
  share_prompts: true
  activation_checkpointing: false
