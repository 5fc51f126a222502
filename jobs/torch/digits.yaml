kind: torch
task: digits.py:build
params: {width: 32}
resources: {workers: 2}
optimizer: {lr: 3e-3, schedule: cosine}
train: {epochs: 10, batch: 64}
