# What is the largest learning rate that each design bears? Each run raises its rate by the same
# factor at every step, from 3e-4 to 3, and stops once it has failed.
#   tapeformer sweep configs/experiments/ramp.yaml --out runs/ramp
base: base.yaml
set:
  model: {layers: 24, width: 32, heads: 2, norm: rmsnorm, bias: false, positions: rope}
  optimizer.lr: 3.0e-4
  schedule: {warmup_steps: 20, decay: ramp, ramp_factor: 10000}
  train.steps: 720
  data.validation_fraction: 0.02  # only the training loss is judged
arms:
  post: {model.norm_placement: post}
  deepnorm: {model.norm_placement: deepnorm}
  hybrid: {model.norm_placement: hybrid}
  mix: {model.norm_placement: mix}
  pre: {}
  keel: {model.norm_placement: keel}
  scaled: {model.norm_placement: scaled}
  sandwich: {model.norm_placement: sandwich}
  dyt: {model.norm: dyt}
  rezero: {model: {norm_placement: none, layer_scale: 0}}
  hc: {model.residual: hc}
  gated attention: {model.attention_gate: element}
grid:
  seed: [1, 2, 3]
