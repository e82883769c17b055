# UNIMO's retrieval on the first 2 layers of all-MiniLM-L6-v2, for two cores. Add task.data=DIR.
run: {dir: runs/unimo-small}
task:
  name: retrieval
  encoder: sentence-transformers/all-MiniLM-L6-v2
  layers: 2
  negatives: batch
  sigmoid: false
  dropout: 0
  feature_dropout: 0.2
workers: {count: 1}
train: {batch_size: 8, epochs: 3}
optim:
  lr: 1.0e-4
  schedule: linear
  warmup: 50
  groups:
    - {match: ["head.features.*", "head.locations.*", "head.norm.*"], lr: 1.0e-3}
ema: {decay: 0.99, warmup: ratio}
eval: {every: 3ep, batch_size: 8}  # captions, each against 16 images
checkpoint: {every: 1ep, monitor: mean_r1, keep: 1}
log: {every: 50}
