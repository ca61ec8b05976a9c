# Which placement fails without a warm-up depends on the init.
base: base.yaml
grid:
  model.norm_placement: [pre, post]
  model.init: [fan_in, xavier, normal, gpt2]
  seed: [1, 2, 3]
