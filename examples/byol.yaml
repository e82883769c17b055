task: {name: "byol:Byol"}
workers: {sync_batchnorm: true}
data: {drop_last: true}
train: {batch_size: 128, max_steps: 1000}
optim: {lr: 3.0e-3, weight_decay: 0.05, schedule: cosine, warmup: 20, max_grad_norm: null}
ema: {match: ["encoder.*", "projector.*"], decay: 0.97, final_decay: 1.0, schedule: cosine}
eval: {every: 500, batch_size: 250}
checkpoint: {monitor: null}  # the last step is the one that is tested and kept
