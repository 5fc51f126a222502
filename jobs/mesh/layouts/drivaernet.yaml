# DrivAerNet++ surface pressure. Give data.root=FOLDER.
kind: mesh.transolver
data: {layout: drivaernet, root: drivaernet}
model: {layers: 4, width: 256, heads: 8, slices: 32, mlp_ratio: 2}
optimizer: {lr: 1e-3, weight_decay: 0}
train: {steps: 200_000, batch: 1, log_every: 50}
forces: {speed: 30}
