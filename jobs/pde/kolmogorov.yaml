# Turbulence on 32 x 32 points, learned from trajectories that are generated on 128 x 128.
kind: pde.multipdenet
resources: {workers: [1, 4]}
equation: {name: kolmogorov, reynolds: 200}
