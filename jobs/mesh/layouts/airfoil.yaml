# Airfoil, for 500 epochs. Give data.root=FOLDER.
kind: mesh.transolver
data: {layout: airfoil, root: airfoil}
model: {layers: 8, width: 128, heads: 8, slices: 64, mlp_ratio: 1}
optimizer: {lr: 1e-3, weight_decay: 1e-5}
train: {steps: 125_000, batch: 4, loss: rel_l2, clip: 0.1, log_every: 50}
