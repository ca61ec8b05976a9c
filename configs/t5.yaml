# T5: an encoder-decoder with relative positions that learns to write out hidden spans.
# Try it with `tapeformer fill`.
extends: quickstart.yaml
model:
  family: encoder_decoder
  layers: 2
  context: 32
  norm: rmsnorm
  norm_eps: 1.0e-6
  activation: relu
  positions: relative
  bias: false
  init: xavier
data:
  tokenizer: bpe
  vocab_size: 2048
objective:
  kind: span_corruption
  mask_rate: 0.2
  mean_span: 1.5  # T5 hides 0.15, in spans of 3; single words are what `fill` is mostly asked for
optimizer:
  lr: 0.02
  matrix_lr: 0.01
train:
  steps: 2000
  batch_size: 32
  eval_every: 500
