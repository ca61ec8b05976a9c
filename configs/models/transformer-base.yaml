# The base model of "Attention Is All You Need": 63,082,496 parameters, which the paper gives as 65M.
model:
  family: encoder_decoder
  layers: 6
  heads: 8
  width: 512
  context: 256
  vocab_size: 37000
  norm_placement: post
  activation: relu
  positions: sinusoidal
  embedding_scale: 22.627416997969522  # sqrt(width)
  init: xavier
  dropout: 0.1
data:
  tokenizer: bpe
  vocab_size: 37000
objective:
  kind: pairs
  label_smoothing: 0.1
optimizer:
  name: adam
  lr: 6.988e-4  # 1 / sqrt(width * warmup_steps)
  betas: [0.9, 0.98]
  eps: 1.0e-9
  weight_decay: 0.0
  clip_norm: 0.0
schedule:
  warmup_steps: 4000
  decay: inverse_sqrt
train:
  steps: 100000
  batch_size: 1024
  micro_batch_size: 32
