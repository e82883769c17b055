task: {name: "gan:Gan"}
data: {drop_last: true}
train: {batch_size: 64, max_steps: 2000}
optim:
  name: adam
  betas: [0.5, 0.99]
  max_grad_norm: null
  phases:
    critic: {match: "critic.*", lr: 2.0e-3}
    generator: {match: "generator.*", lr: 2.0e-4}
ema: {match: "generator.*", decay: 0.99}
eval: {every: 500, batch_size: 250}
checkpoint: {monitor: null}  # the last step is the one that is tested and kept
