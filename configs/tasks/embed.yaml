# An embedder, from pairs of texts that belong together, from scored pairs, or from texts with classes.
#   tapeformer train tasks/embed init_from=hf:sentence-transformers/all-MiniLM-L6-v2 data.path=pairs.csv
extends: base.yaml
objective:
  kind: contrastive
model:
  dropout: 0.1
optimizer:
  lr: 2.0e-5
schedule:
  warmup_limit: 0.1
train:
  epochs: 2
  batch_size: 64  # each row is set against the others of its batch, so more is harder
