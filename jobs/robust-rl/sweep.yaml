# How many samples does the model need? Each count is tried on two seeds.
kind: robust-rl
name: robust-sweep
env: {name: garnet, params: {states: 50, actions: 5, branching: 20}}
uncertainty: {set: tv, radius: 0.2}
tune:
  space: {learner.samples: "randint(2, 200)"}
  search: optuna
  trials: 6
  seeds: 2
