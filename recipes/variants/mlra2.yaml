# Multi-Head Low-Rank Attention with two branches.
model:
  attention: mlra2
  routing: null
