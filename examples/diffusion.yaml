task: {name: "diffusion:Diffusion"}
train: {batch_size: 128, max_steps: 1000}
optim: {lr: 2.0e-3, warmup: 20}
ema: {decay: 0.99, warmup: ratio}
eval: {every: 200}
checkpoint: {every: 200}
