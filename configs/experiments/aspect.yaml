# Which designs gain from depth at a fixed size? Every model has the same number of parameters, so a
# deeper one is narrower. The report takes each at its own best learning rate.
#   tapeformer sweep configs/experiments/aspect.yaml --out runs/aspect
base: base.yaml
parameters: 120000
set:
  model: {heads: 2, norm: rmsnorm, bias: false, positions: rope}
  optimizer.clip_norm: 1.0
  schedule: {warmup_steps: 30, decay: linear, final_lr_fraction: 0.0}
  data.validation_fraction: 0.02
  diagnostics.every: 0
arms:
  pre: {}
  sandwich: {model.norm_placement: sandwich}
  scaled: {model.norm_placement: scaled}
  deepnorm: {model.norm_placement: deepnorm}
  keel: {model.norm_placement: keel}
  hc: {model.residual: hc}
  mhc: {model.residual: mhc}
  full attnres: {model: {residual: attention, residual_block_size: 1}}
  block attnres: {model.residual: attention}
grid:
  model.layers: [3, 6, 12]
  optimizer.lr: [0.003, 0.006, 0.012, 0.024]
  seed: [1, 2, 3]
