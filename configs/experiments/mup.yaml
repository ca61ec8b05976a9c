# Does the best learning rate of a narrow model hold for a wide one? Under muP it does.
#   tapeformer sweep configs/experiments/mup.yaml --out runs/mup
base: base.yaml
set:
  model: {layers: 2, init: normal, bias: false}
  schedule: {warmup_steps: 15, decay: linear, final_lr_fraction: 0.0}
  train: {steps: 150, batch_size: 16}
arms:  # the heads grow in number, and keep their size
  width 32: {model: {width: 32, heads: 2}}
  width 256: {model: {width: 256, heads: 16}}
  width 256 with muP: {model: {width: 256, heads: 16, base_width: 32}}
grid:
  optimizer.lr: [0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.064]
