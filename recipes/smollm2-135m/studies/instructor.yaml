# One small round of martingale training on the distilled human. The studies use its adapter and its test
# questions. It is a file for `martingale run`; the others here are for `martingale simulate`.
model: outputs/smollm2-135m/human/merged
output_dir: outputs/smollm2-135m/instructor
select_by: last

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

training:
  use_peft: true
  lora_r: 16
  lora_alpha: 32
  lora_dropout: 0.0
  lora_target_modules: all-linear
  reward_mode: martingale
  scale_rewards: std
  answer_credit_tokens: 12
  beta: 2.0
  learning_rate: 2.0e-4
  lr_scheduler_type: linear
  per_device_train_batch_size: 16
  share_prompts: true
  activation_checkpointing: false
