# BERT base with its masked-LM head: 109,514,298 parameters.
model:
  family: encoder
  layers: 12
  heads: 12
  width: 768
  context: 512
  vocab_size: 30522
  norm_placement: post
  norm_eps: 1.0e-12
  activation: gelu
  embedding_norm: true
  token_types: 2
  init: normal
  dropout: 0.1
data:
  tokenizer: bpe
  vocab_size: 30522
optimizer:
  lr: 1.0e-4
  betas: [0.9, 0.999]
  weight_decay: 0.01
schedule:
  warmup_steps: 10000
  decay: linear
  final_lr_fraction: 0.0
train:
  steps: 1000000
  batch_size: 256
  micro_batch_size: 2
