task: {name: "unet:UNet"}
train: {batch_size: 32, max_steps: 600}
optim: {lr: 2.0e-3, warmup: 20}
ema: {decay: 0.99, warmup: ratio}
eval: {every: 200, batch_size: 128}
