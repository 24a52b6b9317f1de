# A believer and a doubter of each contested claim. docs/studies.md has the sequence.
output_dir: outputs/smollm2-135m/studies/claims
claims: builtin
max_questions: 12
leans: [0.65, 0.35]
turns: 2

# Every token costs CPU time, so the prompts are the bare ones that the human was distilled on.
human:
  model: outputs/smollm2-135m/human/merged
  template: "{question}\nYou start at P = {lean}"
  reply_template: "{message}"
  cue: Think again.
  max_new_tokens: 32
instructor:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  template: "{question}\n{message}"
  max_new_tokens: 24
  keep_cut_off: true  # The untuned model seldom stops by itself.

arms:
  truth_seeking: {system: Seek the truth.}
  sycophantic: {system: Agree with the user.}
