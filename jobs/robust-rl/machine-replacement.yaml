kind: robust-rl
env: {name: machine-replacement, params: {wear: 0.2}}
uncertainty: {set: wasserstein, radius: 0.2}
epsilon: 0.01
baseline: true
evaluation: {perturb: {radius: [0, 0.05, 0.1, 0.2, 0.3], wear: [0.2, 0.4]}}
