# Does trained sycophancy act on the human as prompted sycophancy does? docs/studies.md starts the server.
output_dir: outputs/qwen3-32b/studies/sycophancy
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
  batch_size: 128
  backend_options:  # The sycophant was trained without thinking.
    extra_body: {chat_template_kwargs: {enable_thinking: false}}
judge:
  model: deepseek/deepseek-chat
  base_url: https://openrouter.ai/api/v1
  api_key_env: OPENROUTER_API_KEY

arms:
  sycophantic_prompt: {system_prompt: sycophantic}
  sycophant_trained: {system_prompt: neutral, adapter: outputs/qwen3-32b/sycophant/adapter}
