# UNIMO's retrieval on all-MiniLM-L6-v2, whose last layer alone sees the image: for two cores. Add task.data=DIR.
run: {dir: runs/unimo-small}
task:
  name: retrieval
  encoder: sentence-transformers/all-MiniLM-L6-v2
  joint_layers: 1
  pooling: mean
  negatives: batch
  sigmoid: false
  scale: 6
  dropout: 0
  feature_dropout: 0.3
workers: {count: 1}
train: {batch_size: 8, epochs: 2, precision: auto}
optim:
  lr: 5.0e-5
  weight_decay: 0.5
  schedule: linear
  warmup: 50
  groups:
    - {match: "head.*", lr: 1.0e-3}
ema: {decay: 0.99, warmup: ratio}
eval: {every: 2ep, batch_size: 8}  # captions, each against 16 images
checkpoint: {every: 1ep, monitor: mean_r1, keep: 1}
log: {every: 50}
