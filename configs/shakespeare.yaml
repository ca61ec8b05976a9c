# nanoGPT's CPU recipe for Tiny Shakespeare, with GPT-2's block. The text is published at
# github.com/karpathy/char-rnn, as data/tinyshakespeare/input.txt. Save it beside this file, or run:
#   tapeformer train configs/shakespeare.yaml data.path=input.txt
seed: 1
model:
  family: decoder
  layers: 4
  heads: 4
  width: 128
  context: 64
  norm_placement: pre
  norm: layernorm
  activation: gelu_tanh
  positions: learned
  init: gpt2
  bias: true
  tie_embeddings: true
  dropout: 0.0
data:
  path: input.txt
  encoding: utf-8
  tokenizer: char
  validation_fraction: 0.1
optimizer:
  name: adamw
  lr: 1.0e-3
  betas: [0.9, 0.99]
  weight_decay: 0.1
  clip_norm: 1.0
schedule:
  warmup_steps: 100
  decay: cosine
  final_lr_fraction: 0.1
train:
  steps: 2000
  batch_size: 12
  eval_every: 250
  precision: auto
