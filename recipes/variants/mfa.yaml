# Multi-matrix Factorization Attention: wide heads on one key and value.
model:
  attention: mfa
  routing: null
