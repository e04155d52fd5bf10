# Embedding-Gated MLA: a small latent, gated by the token's id.
model:
  attention: eg_mla
  routing: null
