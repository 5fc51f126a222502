kind: torch
name: digits-sweep
task: digits.py:build
params: {width: 32}
objective: {metric: val/accuracy, mode: max}
train: {epochs: 5, batch: 64}
tune:
  space: {params.width: "grid(8, 32)", optimizer.lr: "grid(1e-3, 1e-2)"}
