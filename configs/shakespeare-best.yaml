# Reaches nanoGPT's best loss on Tiny Shakespeare, 1.47, with the same tokenizer and split.
#   tapeformer train configs/shakespeare-best.yaml data.path=input.txt
model:
  layers: 4
  heads: 3
  width: 96
  ffn_width: 256
  context: 256
  window: [32, 32, 32, 256]
  norm: rmsnorm
  activation: swiglu
  positions: rope
  rope_base: 500
  qk_norm: head
  tie_embeddings: false
  init: fan_in
  zero_init_outputs: true
  bias: false
data:
  path: input.txt
  tokenizer: char
  validation_fraction: 0.1
optimizer:
  name: muon
  lr: 0.008
  matrix_lr: 0.014
  embedding_lr: 0.03
  head_lr: 0.005
  momentum: 0.9
  betas: [0.8, 0.95]
  weight_decay: 0.2
schedule:
  warmup_steps: 5
  decay: wsd
  decay_fraction: 0.9
  final_lr_fraction: 0.01
train:
  steps: 3100
  batch_size: 8
  eval_every: 0
  eval_windows: 16
