# The quick start. Make the data with `raykiln mesh synth DIR`, and give data.train=DIR/train data.val=DIR/val.
kind: mesh.transolver
resources: {workers: [1, 2]}
data: {train: ellipsoids/train, val: ellipsoids/val, inputs: [normals], targets: [cp]}
train: {steps: 400, batch: 2}
