# This runs as it is, on a toy task. For your own, write train.py beside this file and set task: train.py:build
#
#   def build(width):
#       return raykiln.TorchTask(model=Net(width), train=train_set, val=val_set, loss=F.cross_entropy)
#
kind: torch
name: my-model
task: raykiln.kinds.torch.spirals:build
params:                    # the function's arguments; a sweep can tune them
  width: 64
resources:
  workers: 1               # a number, or [min, max]; each worker takes a GPU if the cluster has them
optimizer:
  lr: 3e-3
  schedule: cosine         # constant, cosine or linear
train:
  epochs: 20               # or steps
  batch: 64                # over all workers
