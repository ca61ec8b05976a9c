# What four common mistakes cost a Pre-Norm model. Each arm makes one.
base: base.yaml
set: {model.layers: 6, train.steps: 600}
arms:
  correct: {}
  no residual: {model.residual: none}
  no final norm: {model.final_norm: false}
  no positions: {model.positions: none}
  no score scale: {model.attention_scale: 1}
grid:
  seed: [1, 2, 3]
