# Does Post-Norm need a warm-up, and do Pre-Norm and DeepNorm do without?
#   tapeformer sweep configs/experiments/warmup.yaml --out runs/warmup
base: base.yaml
grid:
  model.norm_placement: [pre, post, deepnorm]
  schedule.warmup_steps: [0, 150]
  seed: [1, 2, 3, 4, 5]
