# Heavily Compressed Attention: a window, and one entry for each sixteenth of the length.
model:
  attention: hca
  routing: null
