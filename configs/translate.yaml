# The 2017 Transformer, made small and Pre-Norm, for Multi30k's English-German captions (Elliott,
# Frank, Sima'an and Specia, 2016). They are published at github.com/multi30k/dataset, under
# data/task1/tok. Give the source file and then the target file:
#   tapeformer train configs/translate.yaml 'data.path=[train.en, train.de]' \
#       'data.validation_path=[val.en, val.de]'
model:
  family: encoder_decoder
  layers: 2
  encoder_layers: 3
  heads: 4
  width: 192
  ffn_width: 512
  activation: relu
  positions: sinusoidal
  embedding_scale: 13.856406460551018  # sqrt(width)
  init: xavier
  dropout: 0.1
data:
  tokenizer: bpe
  vocab_size: 4096
  validation_fraction: 0.03
objective:
  kind: pairs
  label_smoothing: 0.1
optimizer:
  name: muon
  lr: 3.0e-3
  matrix_lr: 8.0e-3
  betas: [0.9, 0.98]
  momentum: 0.95
  weight_decay: 0.05
schedule:
  warmup_steps: 100
  decay: wsd
  decay_fraction: 0.8
  final_lr_fraction: 0.0
train:
  steps: 1500
  batch_size: 128
  eval_every: 250
  eval_windows: 1024
