# How deep can each placement go without a warm-up?
base: base.yaml
grid:
  model.norm_placement: [pre, post, deepnorm]
  model.layers: [3, 6, 12, 24]
  seed: [1, 2]
