# GPT-2 small at a quarter of its context, where the head and the optimizer weigh.
extends: tiny.yaml
model: {layers: 12, heads: 12, width: 768, context: 256, vocab_size: 50257}
train: {batch_size: 4}
