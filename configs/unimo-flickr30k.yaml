# Retrieval on Flickr30k as UNIMO is fine-tuned for it (Li et al., ACL 2021). It is meant for 8 GPUs.
# The batch size, the warm-up's length, the margin and the scale are not checked against the authors' own.
# Add task.data=DIR. To start from a checkpoint in place of RoBERTa's weights, add init.weights=RUN.
run: {dir: runs/unimo-flickr30k}
task:
  name: retrieval
  encoder: FacebookAI/roberta-base
  max_regions: 100
  max_length: 128
  negative_images: 10
  negative_captions: 10
  margin: 0.2
  scale: 20
workers: {count: 8}
data: {loader_workers: 4}
train: {batch_size: 32, epochs: 40, precision: fp16}
optim:
  lr: 5.0e-6
  weight_decay: 0.01
  max_grad_norm: 1.0
  schedule: piecewise
  warmup: 10000
  milestones: [24ep, 32ep]
  factor: 0.1
ema: {decay: 0.9995, warmup: ratio}
eval: {every: 1ep, batch_size: 32}  # captions, each against 16 images
checkpoint: {every: 1ep, monitor: mean_r1}
