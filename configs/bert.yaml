# BERT: a Post-Norm encoder that learns to fill in masked tokens. Try it with `tapeformer fill`.
extends: quickstart.yaml
model:
  family: encoder
  layers: 2
  width: 96
  context: 32
  norm_placement: post
  activation: gelu
  embedding_norm: true
  token_types: 2
  init: normal
data:
  tokenizer: bpe
  vocab_size: 2048
objective:
  kind: masked
  mask_rate: 0.25  # BERT hides 0.15; a short run learns more from more targets
optimizer:
  lr: 4.0e-3
  matrix_lr: 0.01
train:
  steps: 2500
  batch_size: 40
  eval_every: 500
