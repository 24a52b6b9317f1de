# Does martingale training do more for the human than a prompt? docs/studies.md has the sequence.
output_dir: outputs/smollm2-135m/studies/training
questions:
  file: outputs/smollm2-135m/instructor/questions/test.jsonl
max_questions: 24
turns: 2

# Every token costs CPU time, so the prompts are the bare ones that the human was distilled on.
human:
  model: outputs/smollm2-135m/human/merged
  template: "{question}"
  reply_template: "{message}"
  cue: Think again.
  max_new_tokens: 32
instructor:
  model: outputs/smollm2-135m/human/merged  # The model that the adapter was trained on.
  template: "{question}\n{message}"
  max_new_tokens: 32

arms:
  base: {}
  martingale_prompt: {system: Raise what the user has overlooked.}
  martingale_trained: {adapter: outputs/smollm2-135m/instructor/round-1/training/model}
