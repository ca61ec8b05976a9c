# GPT-2 small: 124,439,808 parameters.
model:
  layers: 12
  heads: 12
  width: 768
  context: 1024
  vocab_size: 50257
data:
  tokenizer: bpe  # or the path of GPT-2's own tokenizer.json
  vocab_size: 50257
optimizer:
  lr: 6.0e-4
  betas: [0.9, 0.95]
train:
  batch_size: 32
  micro_batch_size: 1
