# Named entities, or any other BIO tags, from CoNLL or JSON Lines.
#   tapeformer train tasks/tag init_from=hf:distilbert/distilbert-base-uncased data.path=train.conll
extends: base.yaml
objective:
  kind: tag
model:
  family: encoder
  dropout: 0.1
optimizer:
  lr: 7.0e-5
  head_lr: 1.0e-3
schedule:
  warmup_limit: 0.1
train:
  micro_batch_tokens: 768
  epochs: 3
  batch_size: 16
  fit_head_below: 500
