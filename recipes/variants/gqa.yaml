# Grouped-Query Attention: one key and value for every four heads.
model:
  attention: gqa
  routing: null
