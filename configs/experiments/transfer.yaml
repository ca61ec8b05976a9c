# Does the best learning rate of a small model hold for one four times as wide, or as deep?
#   tapeformer sweep configs/experiments/transfer.yaml --out runs/transfer
base: base.yaml
set:
  model: {norm: rmsnorm, bias: false, positions: rope}
  optimizer.clip_norm: 1.0
  schedule: {warmup_steps: 30, decay: linear, final_lr_fraction: 0.0}
  data.validation_fraction: 0.02
  diagnostics.every: 0
arms:
  pre: {}
  post: {model.norm_placement: post}
  pre with muP: {model: {base_width: 32, base_layers: 3}}
  post with muP: {model: {norm_placement: post, base_width: 32}}  # it has no rule for depth
grid:
  size:  # the heads grow in number, and keep their size
    small: {model: {layers: 3, width: 32, heads: 2}}
    wide: {model: {layers: 3, width: 128, heads: 8}}
    deep: {model: {layers: 12, width: 32, heads: 2}}
  optimizer.lr: [0.002, 0.004, 0.008, 0.016, 0.032, 0.064]
  seed: [1, 2, 3]
