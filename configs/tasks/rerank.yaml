# A cross-encoder, from rows of a query, a passage and a label from 0 to 1.
#   tapeformer train tasks/rerank init_from=hf:cross-encoder/ms-marco-MiniLM-L6-v2 data.path=judged.csv
extends: base.yaml
objective:
  kind: classify
  loss: binary
model:
  dropout: 0.1
optimizer:
  lr: 5.0e-5
schedule:
  warmup_limit: 0.1
train:
  micro_batch_tokens: 768
  epochs: 2
  batch_size: 16
  fit_head_below: 5000
