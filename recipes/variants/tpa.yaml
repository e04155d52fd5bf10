# Tensor Product Attention: heads as products of low-rank factors.
model:
  attention: tpa
  routing: null
