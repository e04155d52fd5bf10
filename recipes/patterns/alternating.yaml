# Any variant, with a window of 64 tokens in every other layer, and sinks in all.
model:
  sink: true
  layers: [{window: 64, routing: null}, {}]
