# The classic placements beside the streams that mix, by depth and without a warm-up.
base: base.yaml
arms:
  pre: {}
  post: {model.norm_placement: post}
  deepnorm: {model.norm_placement: deepnorm}
  sandwich: {model.norm_placement: sandwich}
  mhc: {model.residual: mhc}
  attention: {model.residual: attention}
grid:
  model.layers: [3, 6, 12]
  seed: [1, 2, 3]
