# Muon for the blocks' matrices.
optimizer:
  name: muon
  lr: 3e-3
  decay: linear
  final_lr: 0.0
