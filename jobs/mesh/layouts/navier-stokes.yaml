# Navier-Stokes, one frame from the ten before it, for 500 epochs. Give data.root=FOLDER.
kind: mesh.transolver
data: {layout: navier-stokes, root: navier-stokes}
model: {layers: 8, width: 256, heads: 8, slices: 32, mlp_ratio: 1, reference_grid: 8}
optimizer: {lr: 1e-3, weight_decay: 1e-5}
train: {steps: 250_000, batch: 20, loss: rel_l2, clip: 0, log_every: 50}
