# Kimi Delta Attention: Gated DeltaNet with a decay for each column of the key.
model:
  attention: kda
  routing: null
