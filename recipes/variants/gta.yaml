# Grouped-Tied Attention: values double as half of the keys.
model:
  attention: gta
  routing: null
