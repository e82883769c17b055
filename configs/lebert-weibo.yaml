# LEBERT on Weibo NER as its paper trains it (Liu et al., ACL 2021). It is meant for a GPU.
# Add task.train=FILE task.val=FILE task.test=FILE task.vectors=FILE; the paper's vectors are Tencent's 200-d ones.
run: {dir: runs/lebert-weibo}
task:
  name: tagging
  model: lebert
  encoder: google-bert/bert-base-chinese
  lowercase: true
  max_length: 256
  max_words: 5
  word_width: 200
  dropout: 0.5
workers: {count: 1}
train: {batch_size: 4, epochs: 20, precision: auto}
optim:
  lr: 1.0e-5
  weight_decay: 0
  max_grad_norm: 1.0
  schedule: linear
  warmup: 0.5ep
  groups:
    - {match: "head.*", lr: 1.0e-4}  # the adapter, the word vectors, the LSTM, the last linear layer and the CRF
ema: {decay: 0.998, warmup: ratio}
eval: {every: 1ep, batch_size: 32}
checkpoint: {every: 1ep, monitor: f1}
