# The cart and the pole may weigh from a quarter to eight times what the model says. A fall costs 5, and puts the pole
# back up. Needs the extra `mujoco`.
kind: robust-rl
env: {id: InvertedPendulum-v5, action_noise: 0.5, failure_penalty: 5}
uncertainty: {set: parameters, ranges: {mass: [0.25, 8]}}
epsilon: 0.1
span: 10
learner: {name: ppo, steps: 200_000, minibatch: 250, epochs: 6, lr: 2e-3}
baseline: true
evaluation: {perturb: {mass: [0.2, 0.25, 0.5, 1, 2, 4, 8, 10]}, steps: 1000}
