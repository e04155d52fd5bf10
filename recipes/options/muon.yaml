# Muon for the blocks' matrices. The rate was tuned on small models: lower it for large ones.
optimizer:
  name: muon
  lr: 1.2e-2
  warmup: 0.05
  final_lr: 0.0
