# What the fine-tuning tasks share. Each takes its model from init_from; see docs/fine-tuning.md.
optimizer:
  betas: [0.9, 0.98]
  weight_decay: 0.01
schedule:
  warmup_steps: 30
  decay: linear
  final_lr_fraction: 0.0
train:
  epochs: 3
  batch_size: 32
  eval_at_start: true
  eval_windows: 2000
diagnostics:
  every: 0
