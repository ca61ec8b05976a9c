# GLM: one stack reads a text with blanks as its prefix, and then writes the blanks.
# Try it with `tapeformer fill`.
extends: quickstart.yaml
model:
  family: prefix
  span_positions: true
  layers: 2
  context: 32
data:
  tokenizer: bpe
  vocab_size: 2048
objective:
  kind: blank_infilling
  mask_rate: 0.25  # GLM hides 0.15; a short run learns more from more targets
  mean_span: 1     # and its spans average 3; single words are what `fill` is mostly asked for
optimizer:
  matrix_lr: 0.01
train:
  steps: 2500
  batch_size: 40
  eval_every: 500
