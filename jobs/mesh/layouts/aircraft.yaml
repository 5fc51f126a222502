# The aircraft set of Transolver++, for 200 epochs. Give data.root=FOLDER.
kind: mesh.transolver
data: {layout: aircraft, root: aircraft}
model: {layers: 4, width: 256, heads: 8, slices: 32, mlp_ratio: 2, dropout: 0.1}
optimizer: {lr: 1e-3, weight_decay: 0}
train: {steps: 28_000, batch: 1, clip: 1, log_every: 50}
