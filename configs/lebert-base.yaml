# LEBERT on all of bert-base-chinese, with the short schedule of lebert-small, for two cores.
# Add task.train=FILE task.val=FILE task.test=FILE task.vectors=FILE.
extends: lebert-small
run: {dir: runs/lebert-base}
task: {layers: null}
optim: {lr: 8.0e-5}
