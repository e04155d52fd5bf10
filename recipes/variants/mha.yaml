# Multi-Head Attention: the baseline, with the largest cache.
model:
  attention: mha
  routing: null
