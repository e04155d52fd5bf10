# Multi-Head Low-Rank Attention with four branches.
model:
  attention: mlra4
  routing: null
