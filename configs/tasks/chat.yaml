# A chat model, with LoRA, from rows of messages or of a prompt and its completion.
#   tapeformer train tasks/chat init_from=hf:HuggingFaceTB/SmolLM2-135M-Instruct data.path=chats.jsonl
# To train every weight, add lora.rank=0 optimizer.lr=1e-4.
extends: base.yaml
objective:
  kind: chat
data:
  validation_fraction: 0.05
lora:
  rank: 16
optimizer:
  lr: 1.0e-3
schedule:
  warmup_steps: 10
train:
  micro_batch_tokens: 768
  epochs: 1
  batch_size: 8
  eval_every: 100
  eval_windows: 64
