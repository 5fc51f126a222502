# The small Darcy set of the neuraloperator library, saved as .npz with arrays x and y of [samples, 16, 16].
kind: mesh.transolver
data: {train: darcy_train_16.npz, val: darcy_test_16.npz, inputs: [x], targets: [y]}
train: {steps: 2500, batch: 8, log_every: 10}
