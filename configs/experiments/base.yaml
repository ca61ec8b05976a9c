# The small, deep model that the sweeps here start from. Nothing cushions it: no warm-up, decay or
# clipping. It reads the text that `./run demo` makes, unless you give data.path=FILE.
model:
  layers: 12
  heads: 4
  width: 64
  context: 32
  activation: gelu
  init: fan_in
  tie_embeddings: false
data:
  path: ../../data/fortunes.txt
optimizer:
  name: adam
  lr: 3.0e-3
  betas: [0.9, 0.98]
  weight_decay: 0.0
  clip_norm: 0.0
schedule:
  warmup_steps: 0
  decay: constant
train:
  steps: 300
  batch_size: 8
  eval_every: 0
  eval_windows: 32
  log_every: 5
diagnostics:
  every: 25
