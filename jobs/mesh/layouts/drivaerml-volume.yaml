# DrivAerML volumes, whole and over 64 GPUs. Give data.root=FOLDER.
kind: mesh.transolver
data: {layout: drivaerml-volume, root: drivaerml-volume}
model: {layers: 8, width: 256, heads: 8, slices: 64, mlp_ratio: 2}
optimizer: {lr: 1e-3}
train: {steps: 40_000, batch: 1, shards: 64, log_every: 50}
resources: {workers: 64}
