# Online training on a CPU.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: builtin:train
output_dir: outputs/smollm2-135m-online

use_peft: true
lora_r: 16
lora_alpha: 32
lora_dropout: 0.0
lora_target_modules: all-linear

# This model knows too little to teach itself, so it cannot use the default objective.
objectives: {consistency: 1, brier_loss: 10}
max_steps: 64
per_device_train_batch_size: 4
steps_per_generation: 8
# Far below the default of 512, so that a CPU is done in minutes.
max_completion_length: 16
# A model this small gives P(no) as it gives P(yes), so the two orders would teach it 0.5. Measure it with
# --no_swap_options too, and leave this line out for a model that can tell them apart.
readout_settings: {swap_options: false}

logging_steps: 8
save_steps: 16
save_total_limit: 2
