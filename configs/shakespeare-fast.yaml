# Reaches the loss of shakespeare.yaml in seconds, with the same tokenizer and split.
#   tapeformer train configs/shakespeare-fast.yaml data.path=input.txt
model:
  layers: 2
  heads: 2
  width: 64
  context: 32
  norm: rmsnorm
  activation: relu2
  positions: rope
  rope_base: 100
  qk_norm: head
  bias: false
  tie_embeddings: false
  init: fan_in
  zero_init_outputs: true
data:
  path: input.txt
  tokenizer: char
  validation_fraction: 0.1
optimizer:
  name: muon
  lr: 0.02
  matrix_lr: 0.03
  embedding_lr: 0.1
  head_lr: 0.01
  betas: [0.8, 0.95]
  weight_decay: 0.0
schedule:
  warmup_steps: 10
  decay: wsd
  decay_fraction: 0.7
  final_lr_fraction: 0.0
train:
  steps: 400
  batch_size: 32
  eval_every: 0
  eval_windows: 16
