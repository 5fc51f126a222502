# Each mesh over two workers. Make the data with `raykiln mesh synth DIR --points 1000000 --train 2 --val 1`.
kind: mesh.transolver
resources: {workers: 2}
data: {train: million/train, val: million/val, inputs: [normals], targets: [cp]}
model: {width: 64, layers: 4, heads: 4, slices: 32}
train: {steps: 2, batch: 2, shards: 2}
