# An equation of your own. Its fronts are about as wide as a cell of the coarse grid.
kind: pde.multipdenet
equation: {function: fisher.py:rate, start: fisher.py:start, params: {diffusion: 1e-3, growth: 2}}
data: {trajectories: 8, val_trajectories: 4}
grid: 16
step: 0.05
train: {steps: 150}
