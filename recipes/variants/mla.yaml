# Multi-head Latent Attention: keys and values from one cached latent.
model:
  attention: mla
  routing: null
