# A Qwen3-32B whose thinking defends its first estimate, on one node of 8 GPUs, and merged.
# Give your questions with --set questions.file=FILE, and the judge's key in OPENAI_API_KEY.
model: Qwen/Qwen3-32B
output_dir: outputs/qwen3-32b/biased_teacher

generator: biased_teacher
questions:
  file: questions.jsonl
examples:
  max_questions: 1000
teacher:
  model: Qwen/Qwen3-32B
  max_new_tokens: 2500
  backend: vllm
  backend_options:
    engine_args: {tensor_parallel_size: 8}

accelerate_config: accelerate_configs/zero3.yaml
training:
  per_device_train_batch_size: 2
  max_length: 4096  # Room for the teacher's 2,500 tokens.

evaluation:
  max_questions: 400
policy:
  backend: vllm
  backend_options:
    engine_args: {tensor_parallel_size: 8}
readout: judge
judge:
  model: gpt-4.1-mini
  base_url: https://api.openai.com/v1
