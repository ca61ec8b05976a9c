# A prefix LM: a leading part of each window is read both ways, and the rest is predicted.
extends: quickstart.yaml
model:
  family: prefix
objective:
  kind: prefix
