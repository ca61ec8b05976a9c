# Does the parallel block need a warm-up, as Post-Norm does?
base: experiments/base
arms:
  pre: {}
  post: {model.norm_placement: post}
  parallel: {model.block: parallel}
grid:
  schedule.warmup_steps: [0, 150]
  seed: [1, 2]
