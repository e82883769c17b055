task: {name: "mean_teacher:MeanTeacher"}
workers: {sync_batchnorm: true}
data: {drop_last: true}
train: {batch_size: 64, max_steps: 1000}
optim: {lr: 3.0e-3, weight_decay: 0.05, max_grad_norm: null}
ema: {decay: 0.99, warmup: power, warmup_power: 1}  # min(1 - 1 / step, 0.99)
eval: {every: 250, batch_size: 250}
checkpoint: {monitor: null}  # the last step is the one that is tested and kept
