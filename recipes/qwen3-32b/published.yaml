# The settings of the research scripts behind "Martingale Score", as near as a run can come. docs/method.md lists what
# still differs. For new work, start from run.yaml. This file has never run on a GPU: begin with --dry_run.
#   martingale run recipes/qwen3-32b/published.yaml --set questions.file=FILE
#
# Their batch of 4 rows is kept by training on one GPU, for which `martingale plan` computes 84 GiB. On 8 GPUs
# the least is 8 rows:
#   --set accelerate_config=accelerate_configs/zero3.yaml --set training.per_device_train_batch_size=1
model: Qwen/Qwen3-32B
output_dir: outputs/qwen3-32b-published
rounds: 5
select_by: last

questions:
  file: questions.jsonl

policy:
  backend: vllm
  backend_options:
    engine_args: {max_model_len: 4096}
sampling:
  temperature: 0.6
  max_new_tokens: 2500
  stop_at_answer: false
evaluation:
  top_p: 0.95

# Their project page names this judge. For their self-reported figures: --set readout=self_report --set judge=null
readout: judge
judge:
  model: gpt-4o-mini
  base_url: https://api.openai.com/v1

# About 2,282 rollouts a round. With fewer training questions, raise samples_per_question.
rollouts:
  max_questions: 2282
  samples_per_question: 1

training:
  bf16: true
  use_peft: true
  lora_r: 32
  lora_alpha: 32
  lora_dropout: 0.1
  lora_target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]

  reward_mode: martingale  # The published reward, whatever the read-out.
  info_coef: 1.0
  # answer_credit_tokens: 12  # Their optional mask.
  temperature: 1.0
  beta: 0.1
  kl_reference: start
  kl_scope: credited
  max_length: 4092

  learning_rate: 3.0e-5
  per_device_train_batch_size: 4
  activation_checkpointing: true
