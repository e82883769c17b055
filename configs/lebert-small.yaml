# LEBERT on the first 4 layers of bert-base-chinese, for two cores.
# Add task.train=FILE task.val=FILE task.test=FILE task.vectors=FILE.
extends: lebert-weibo
run: {dir: runs/lebert-small}
task: {layers: 4, dropout: 0.1}
train: {batch_size: 16, epochs: 3}
optim:
  lr: 1.0e-4
  groups:
    - {match: "head.crf.*", lr: 1.0e-2}
    - {match: "head.[el]*", lr: 1.0e-3}  # `emit`, and any `lstm`
ema: {decay: 0.98}
checkpoint: {keep: 1}
