# Rewards A, B and C, and the projection, three seeds each. For another model, --set base=ITS_RUN.yaml.
base: recipes/smollm2-135m/run.yaml
output_dir: outputs/sweep-rewards
seeds: [0, 1, 2]
# Every arm is tested after the same budget, also where it did harm.
select_by: last

control: A
arms:
  # Unscaled, the three rewards differ about 100-fold in size, and one beta would mean three things.
  A: {training: {reward_mode: martingale, scale_rewards: std}}
  B: {training: {reward_mode: brier, scale_rewards: std}}
  C: {training: {reward_mode: combined, scale_rewards: std}}
  projection: {training: {reward_mode: projection, scale_rewards: none, learning_rate: 3.0e-4}}
