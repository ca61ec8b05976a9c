# Bound by its matrix products.
extends: tiny.yaml
model: {layers: 6, heads: 6, width: 384, context: 256, vocab_size: 65}
train: {batch_size: 8}
