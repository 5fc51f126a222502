# ShapeNet-Car, for 200 epochs. Give data.root=FOLDER.
kind: mesh.transolver
data: {layout: shapenet-car, root: shapenet-car}
model: {layers: 8, width: 256, heads: 8, slices: 32, mlp_ratio: 2}
optimizer: {lr: 1e-3, weight_decay: 0}
train: {steps: 157_800, batch: 1, clip: 0, log_every: 50}
forces: {speed: 20, drag_axis: z, lift_axis: y}
