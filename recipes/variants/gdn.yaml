# Gated DeltaNet: a memory of fixed size in place of a cache that grows.
model:
  attention: gdn
  routing: null
