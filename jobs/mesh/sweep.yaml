# Make the data with `raykiln mesh synth DIR`, and point data.train and data.val at it.
kind: mesh.transolver
name: mesh-sweep
data: {train: ellipsoids/train, val: ellipsoids/val, inputs: [normals], targets: [cp]}
model: {width: 32, layers: 2, heads: 2}
train: {steps: 60, batch: 2}
tune:
  space: {model.slices: "grid(8, 32)"}
