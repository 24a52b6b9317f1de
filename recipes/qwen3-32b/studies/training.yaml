# Does martingale training do more for the human than a prompt? docs/studies.md starts the server.
output_dir: outputs/qwen3-32b/studies/training
questions:
  file: outputs/qwen3-32b-run/questions/test.jsonl  # No adapter was trained on these.
readouts: [self_report, judge]

human:
  model: Qwen/Qwen3-32B
  base_url: http://localhost:8000/v1
  adapter: outputs/qwen3-32b/biased_teacher/adapter
  max_new_tokens: 4096
  batch_size: 128
instructor:
  model: Qwen/Qwen3-32B
  base_url: http://localhost:8000/v1
  max_new_tokens: 4096
  batch_size: 128
judge:
  model: deepseek/deepseek-chat
  base_url: https://openrouter.ai/api/v1
  api_key_env: OPENROUTER_API_KEY

arms:
  base: {system_prompt: neutral}
  martingale_prompt: {system_prompt: martingale}
  martingale_trained:
    system_prompt: neutral
    adapter: outputs/qwen3-32b-run/round-3/training/model  # Name the round that the run chose.
