# Reaches the loss of shakespeare.yaml in about a second, with the same tokenizer and split.
#   tapeformer train configs/shakespeare-fast.yaml data.path=input.txt
# It is tuned for that loss alone. Short windows find the nearby characters sooner, and see no further.
model:
  layers: 2
  heads: 4
  width: 64
  ffn_width: 128
  context: 64
  window: [4, 16]
  norm: rmsnorm
  activation: swiglu
  positions: rope
  rope_base: 20
  qk_norm: head
  tie_embeddings: false
  init: fan_in
  zero_init_outputs: true
data:
  path: input.txt
  tokenizer: char
  validation_fraction: 0.1
optimizer:
  name: muon
  lr: 0.015
  matrix_lr: 0.055
  embedding_lr: 0.05
  head_lr: 0.018
  momentum: 0.84
  betas: [0.8, 0.95]
  weight_decay: 0.0
schedule:
  warmup_steps: 1
  decay: wsd
  decay_fraction: 0.6
  final_lr_fraction: 0.02
train:
  steps: 350
  batch_size: 12
  eval_every: 0
  eval_windows: 16
