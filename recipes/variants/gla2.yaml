# Grouped Latent Attention with two latents.
model:
  attention: gla2
  routing: null
