# Bound by attention.
extends: tiny.yaml
model: {layers: 4, heads: 4, width: 256, context: 2048, vocab_size: 256}
train: {batch_size: 1}
