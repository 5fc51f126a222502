# Needs the extra `mujoco`. A fall costs 5 and puts the pole back up.
kind: robust-rl
env: {id: InvertedPendulum-v5, action_noise: 0.5, failure_penalty: 5}
uncertainty: {set: double-sampling, radius: 0.1667}
epsilon: 0.1
span: 10
learner: {name: ppo, steps: 60_000, minibatch: 250, epochs: 6, lr: 2e-3}
baseline: true
evaluation: {perturb: {mass: [0.25, 0.5, 1, 2, 4, 8]}, steps: 1000}
