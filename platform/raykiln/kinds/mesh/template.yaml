# Make its data first, beside this file: raykiln mesh synth ellipsoids
kind: mesh.transolver
name: my-surrogate
resources:
  workers: [1, 2]          # a number, or [min, max]; each worker takes a GPU if the cluster has them
data:
  train: ellipsoids/train/*.vtu
  val: ellipsoids/val/*.vtu
  inputs: [normals]        # beside the coordinates; `raykiln mesh inspect FILE` lists a file's fields
  targets: [cp]
model:
  width: 64
  layers: 4
  heads: 4
  slices: 32
  adaptive_temperature: true   # with both of these off it is the original Transolver
  gumbel: true
train:
  steps: 400
  batch: 2                 # meshes in a step
  shards: 1                # workers that each mesh's points are spread over
