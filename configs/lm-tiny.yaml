# A byte-level transformer of 132k parameters, trained on the source of Python's standard library.
# For your own text, add task.files=PATH.
run: {dir: runs/lm-tiny}
task: {name: language_model}
train: {batch_size: 32, max_steps: 1500, precision: auto}
optim: {lr: 3.0e-3, warmup: 30}
ema: {decay: 0.99, warmup: ratio}
eval: {every: 250, batch_size: 64, limit_batches: 16}
checkpoint: {every: 250}
