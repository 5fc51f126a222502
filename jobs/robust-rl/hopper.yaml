# The hopper's weight is not known, and its actions may arrive up to three steps late. Needs the extra `mujoco`.
kind: robust-rl
env: {id: Hopper-v5, failure_penalty: 50, episode_steps: 500}
uncertainty: {set: parameters, ranges: {mass: [0.6, 1.6], delay: [0, 3]}}
epsilon: 2
span: 200
learner: {name: ppo, steps: 800_000, batch: 4000, minibatch: 500, epochs: 8, lr: 1e-3, gae_lambda: 0.95}
baseline: true
evaluation: {perturb: {mass: [0.5, 0.6, 1, 1.6, 1.8], delay: [0, 3]}, steps: 1000, episodes: 4}
