# Group relative policy optimization, with LoRA, from rows of a prompt and whatever its reward needs.
#   tapeformer train tasks/grpo init_from=hf:HuggingFaceTB/SmolLM2-135M-Instruct data.path=sums.jsonl objective.reward=number
# To train every weight, add lora.rank=0 optimizer.lr=1e-6. See docs/post-training.md.
extends: chat.yaml
objective:
  kind: grpo
optimizer:
  lr: 1.0e-4
train:
  batch_size: 8  # prompts, each of which gets objective.group_size answers
  eval_every: 50
  eval_windows: 32
  log_every: 1
  sample_tokens: 64
