# Many small ops, where overhead shows.
extends: tiny.yaml
model: {layers: 48, heads: 4, width: 64, context: 64, vocab_size: 65}
train: {batch_size: 8}
