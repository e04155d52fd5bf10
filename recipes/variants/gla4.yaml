# Grouped Latent Attention with four latents.
model:
  attention: gla4
  routing: null
