# A BatchNorm convnet on scikit-learn's handwritten digits, read from Parquet through Ray Data.
# For your own Parquet files or image folder, add task.train=PATH.
run: {dir: runs/digits}
task: {name: classification}
train: {batch_size: 64, epochs: 10, precision: auto}
optim: {lr: 3.0e-3, schedule: cosine, warmup: 0.5ep}
ema: {decay: 0.98, warmup: ratio}
eval: {every: 1ep}
checkpoint: {every: 1ep, monitor: accuracy}
