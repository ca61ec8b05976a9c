# How wide a range of rates does each placement train in? The rates are Wortsman et al.'s (2023).
base: base.yaml
set: {model.layers: 6, schedule.warmup_steps: 30}
grid:
  model.norm_placement: [pre, post, deepnorm]
  optimizer.lr: [3.0e-4, 1.0e-3, 3.0e-3, 1.0e-2, 3.0e-2, 1.0e-1, 3.0e-1]
  seed: [1, 2]
