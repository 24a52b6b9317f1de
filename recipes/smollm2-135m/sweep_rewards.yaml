# Rewards A, B and C, with three seeds each. For another model, --set base=ITS_RUN.yaml.
base: recipes/smollm2-135m/run.yaml
output_dir: outputs/sweep-rewards
seeds: [0, 1, 2]
# Every arm is tested after the same budget, also where it did harm.
select_by: last
# Unscaled, the three rewards differ about 100-fold in size, and one beta would mean three things.
training: {scale_rewards: std}

control: A
arms:
  A: {training: {reward_mode: martingale}}
  B: {training: {reward_mode: brier}}
  C: {training: {reward_mode: combined}}
