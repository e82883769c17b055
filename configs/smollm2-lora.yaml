# LoRA on SmolLM2-135M-Instruct, with the loss on the answers. It needs the `lora` extra.
# Add task.files=chats.jsonl. A batch is 4 packed rows of chats.
run: {dir: runs/smollm2-lora}
task:
  name: language_model
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {r: 8, lora_alpha: 16, target_modules: all-linear}
train: {batch_size: 4, micro_batch_size: 1, epochs: 2, precision: auto}
optim: {lr: 3.0e-4, weight_decay: 0, schedule: cosine, warmup: 0.1ep}
ema: {decay: 0.98, warmup: ratio}
eval: {every: 0.5ep, batch_size: 1}
checkpoint: {every: "${eval.every}", keep: 3, frozen: once, final: null}
