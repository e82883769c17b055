task: {name: "cnn:Cnn"}
train: {batch_size: 100, max_steps: 1800}
optim: {lr: 1.0e-3, schedule: cosine}
ema: {decay: 0.99, warmup: ratio}
eval: {every: 200, batch_size: 500}
checkpoint: {monitor: val/ema/accuracy, keep: 1}
log: {every: 100}
