# A student that learns from a teacher, on running text or on chats. A new one takes the teacher's tokenizer.
#   tapeformer train tasks/distill objective.teacher=runs/large data.path=book.txt model.layers=2 optimizer.lr=3e-3
# To tune a student that is trained already, add init_from=MODEL lora.rank=16. See docs/post-training.md.
extends: base.yaml
objective:
  kind: distill
data:
  validation_fraction: 0.05
optimizer:
  lr: 3.0e-4
train:
  micro_batch_tokens: 2048
  batch_size: 16
  eval_every: 250
  eval_windows: 64
  sample_tokens: 64
