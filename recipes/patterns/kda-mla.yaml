# Three layers of Kimi Delta Attention to one of MLA without RoPE, as in Kimi Linear.
model:
  attention: mla
  routing: null
  layers: [kda, kda, kda, {attention: mla, rope: false}]
