kind: robust-rl
env: {name: inventory, params: {demand: 4}}
uncertainty: {set: chi2, radius: 0.5}
epsilon: 0.01
baseline: true
evaluation: {perturb: {demand: [1, 2, 3, 4, 5, 6, 8]}}
