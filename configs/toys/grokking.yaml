# Grokking (Power et al., 2022). The model memorises half of the table of addition modulo 53 within
# a few hundred steps, and only much later gets the other half right.
#   tapeformer train toys/grokking
model:
  layers: 1
  heads: 4
  width: 64
  context: 4
  activation: relu
  init: fan_in
  tie_embeddings: false
data:
  path: toy:add-53
  tokenizer: word
  validation_fraction: 0.5
objective:
  kind: pairs
optimizer:
  lr: 3.0e-3
  betas: [0.9, 0.98]
  weight_decay: 1.0  # this is what drives it from the memorised table to the rule
schedule:
  warmup_steps: 10
  decay: wsd
  decay_fraction: 0.2
train:
  steps: 2500
  batch_size: 256
  eval_every: 25
  eval_at_start: true
  checkpoint_every: 500
  log_every: 25
