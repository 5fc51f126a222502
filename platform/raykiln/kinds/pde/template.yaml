# Runs as it is. `raykiln check FILE` prints the plan, and `raykiln schema pde.multipdenet` every key.
kind: pde.multipdenet
name: my-solver
resources:
  workers: [1, 2]      # they generate trajectories side by side, and then share each batch
equation:
  name: burgers        # or kdv, burgers-2d, gray-scott, kolmogorov; or function: yours.py:rate
data:
  trajectories: auto   # generated and cached; for yours, remove this and name .npy, .npz or .mat files as train
grid: auto             # points of the coarse solver
step: auto             # the time of one macro step
train:
  steps: 300
