# AirfRANS, on whole meshes, for 398 epochs. Give data.root=FOLDER.
kind: mesh.transolver
data: {layout: airfrans, root: airfrans}
model: {layers: 8, width: 256, heads: 8, slices: 32, mlp_ratio: 2, reference_grid: 8}
optimizer: {lr: 1e-3, weight_decay: 0}
train: {steps: 318_400, batch: 1, clip: 0, log_every: 50}
forces: {speed: speed, angle_of_attack: angle}
