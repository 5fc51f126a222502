kind: robust-rl
env: {name: garnet, params: {states: 1000, actions: 10, branching: 10}}
uncertainty: {set: tv, radius: 0.2}
epsilon: 0.01
learner: {name: model-based, samples: 10_000}
