# Every kind of schedule and both negative controls, on one budget. For another model, --set base=ITS_RUN.yaml.
# Questions fall into four equal buckets by the starting policy's Brier score.
base: recipes/smollm2-135m/run.yaml
output_dir: outputs/sweep-curricula
seeds: [0, 1, 2]
select_by: last
rounds: 3
rollouts: {max_questions: null}
curriculum: {steps_per_round: 12}
# A decaying rate would weigh a round's early steps more than its late ones.
training: {share_prompts: false, lr_scheduler_type: constant}

control: unfiltered
arms:
  unfiltered: {curriculum: {schedule: unfiltered}}
  easy: {curriculum: {schedule: easy}}
  medium: {curriculum: {schedule: medium}}
  hard: {curriculum: {schedule: hard}}
  mix: {curriculum: {schedule: "easy=1,medium=1,hard=1"}}
  staged: {curriculum: {schedule: "easy:12,medium:12,hard:12"}}
  too_hard: {curriculum: {schedule: too_hard}}
  shuffled_rewards: {training: {shuffle_rewards: true}}
