# Direct preference optimization, with LoRA, from rows of a prompt, a chosen and a rejected answer.
#   tapeformer train tasks/dpo init_from=hf:HuggingFaceTB/SmolLM2-135M-Instruct data.path=preferences.jsonl
# To train every weight, add lora.rank=0 optimizer.lr=1e-6. See docs/post-training.md.
extends: chat.yaml
objective:
  kind: dpo
optimizer:
  lr: 5.0e-5
train:
  sample_tokens: 64
