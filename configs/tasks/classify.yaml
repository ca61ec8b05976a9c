# One label, several, or one score, for each text or pair of texts.
#   tapeformer train tasks/classify init_from=hf:sentence-transformers/all-MiniLM-L6-v2 data.path=tickets.csv
extends: base.yaml
objective:
  kind: classify
  label_smoothing: 0.1
data:
  enough_validation_rows: 500
model:
  dropout: 0.1
optimizer:
  lr: 1.5e-4
  head_lr: 2.0e-3  # the head is new, and has the furthest to go
schedule:
  warmup_limit: 0.1
train:
  micro_batch_tokens: 768
  epochs: 6
  fit_head_below: 5000
  keep_mean_pooling: true
few_rows:
  below: 5000
  lr: 3.0e-5  # the fit is good already, and larger steps undo it
  head_lr: 3.0e-5
  label_smoothing: 0
