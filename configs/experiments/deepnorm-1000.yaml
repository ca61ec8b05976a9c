# A thousand layers. DeepNorm alone is not enough: with biases, or with one learning rate for
# everything, it stalls as Post-Norm does. Each cell needs about 1.5 GB.
base: base.yaml
set:
  model: {layers: 1000, width: 32, heads: 2, bias: false}
  optimizer: {lr: 1.0e-4, embedding_lr: 3.0e-3, head_lr: 3.0e-3}
  schedule.warmup_steps: 20
  train.steps: 220
  data.validation_fraction: 0.03  # scoring a tenth of the text would take as long as training
grid:
  model.norm_placement: [deepnorm, post]
