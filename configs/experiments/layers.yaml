# What does deleting each trained layer cost, under each placement? Every arm must train, so this
# has a warm-up and clipping.
#   tapeformer sweep configs/experiments/layers.yaml --out runs/layers
#   tapeformer layers runs/layers --out layers.html
base: base.yaml
set:
  model.layers: 8
  model.positions: rope
  data.validation_fraction: 0.01
  optimizer.clip_norm: 1.0
  schedule.warmup_steps: 100
  schedule.decay: linear
  train.steps: 600
  diagnostics.every: 100
grid:
  model.norm_placement: [pre, post, deepnorm, sandwich, output, scaled, mix, hybrid, keel]
  seed: [1, 2, 3]
