# DrivAerML surfaces, whole and over 8 GPUs, for 800 epochs. Give data.root=FOLDER.
kind: mesh.transolver
data: {layout: drivaerml, root: drivaerml}
model: {layers: 24, width: 256, heads: 8, slices: 64, mlp_ratio: 2}
optimizer: {lr: 1e-3}
train: {steps: 320_000, batch: 1, shards: 8, log_every: 50}
forces: {shear: wallShearStressMeanTrim, shear_acts_on: fluid}  # set speed and reference_area too
resources: {workers: 8}
