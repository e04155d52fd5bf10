# Warm-up, a stable rate, and decay over the last fifth. Such a run can be extended.
optimizer:
  warmup: 0.05
  cooldown: 0.2
