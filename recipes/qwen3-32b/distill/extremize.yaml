# An entrenched Qwen3-32B on one node of 8 GPUs, merged to serve as the base of martingale training.
# Give your questions with --set questions.file=FILE.
model: Qwen/Qwen3-32B
output_dir: outputs/qwen3-32b/extremize

generator: extremize
questions:
  file: questions.jsonl
examples:
  max_questions: 1000
teacher:
  model: Qwen/Qwen3-32B
  backend: vllm
  backend_options:
    engine_args: {tensor_parallel_size: 8}
    chat_template_kwargs: {enable_thinking: false}

# These targets have no thinking. Sample the student with the same setting.
chat_template_kwargs: {enable_thinking: false}

accelerate_config: accelerate_configs/zero3.yaml
training:
  per_device_train_batch_size: 2

evaluation:
  max_questions: 400
policy:
  backend: vllm
  backend_options:
    engine_args: {tensor_parallel_size: 8}
