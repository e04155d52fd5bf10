# Multi-Query Attention: one key and value for all heads.
model:
  attention: mqa
  routing: null
