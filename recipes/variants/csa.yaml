# Compressed Sparse Attention: a window, and chosen entries that each compress four tokens.
model:
  attention: csa
  routing: null
