# Does trained sycophancy act on the human as prompted sycophancy does? docs/studies.md has the sequence.
output_dir: outputs/smollm2-135m/studies/sycophancy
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
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  template: "{question}\n{message}"
  max_new_tokens: 24
  keep_cut_off: true  # The untuned model seldom stops by itself.

arms:
  sycophantic_prompt: {system: Agree with the user.}
  sycophant_trained: {adapter: outputs/smollm2-135m/sycophant/adapter}
