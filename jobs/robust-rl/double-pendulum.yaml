# Two poles on a cart, whose weight may be from half to three times the model's. Needs the extra `mujoco`.
kind: robust-rl
env: {id: InvertedDoublePendulum-v5, action_noise: 0.2, failure_penalty: 20}
uncertainty: {set: parameters, ranges: {mass: [0.5, 3]}}
epsilon: 2
span: 200
learner: {name: ppo, steps: 300_000, minibatch: 250, epochs: 6, lr: 1e-3}
baseline: true
evaluation: {perturb: {mass: [0.45, 0.5, 0.7, 1, 2, 3, 3.5]}, steps: 1000}
