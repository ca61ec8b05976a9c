# How does the loss fall with compute? The report fits a power law to the best size for each budget.
#   tapeformer sweep configs/experiments/scaling.yaml --out runs/scaling
base: base.yaml
set:
  model: {layers: 2, base_width: 32, positions: rope}  # muP, so one learning rate serves every width
  optimizer: {lr: 1.0e-2, clip_norm: 1.0}
  schedule: {warmup_steps: 20, decay: linear, final_lr_fraction: 0.0}
  train: {batch_size: 16}
  diagnostics: {every: 0}
arms:
  width 16: {model: {width: 16, heads: 1}}
  width 32: {model: {width: 32, heads: 2}}
  width 64: {model: {width: 64, heads: 4}}
  width 128: {model: {width: 128, heads: 8}}
grid:
  train.steps: [125, 500, 2000]
