kind: robust-rl
name: my-controller
env:
  name: inventory          # or machine-replacement, garnet; or else one of these:
  # mdp: machine.json      # {"P": P[s][a][s'], "r": r[s][a]}
  # id: Pendulum-v1        # a Gymnasium id, or my_module:make_env
uncertainty:
  set: tv                  # or contamination, chi2, kl, wasserstein, double-sampling
  radius: 0.2              # for a simulator, rather {set: parameters, ranges: {mass: [0.5, 2], delay: [0, 2]}}
epsilon: 0.01              # the long-run reward per step that you can afford to lose; it sets the discount
learner:
  name: model-based        # or exact, ppo
  samples: auto            # as many as it takes to prove that no more than epsilon is lost
baseline: true             # also train a learner that trusts the model, to compare
evaluation:
  perturb: {demand: [1, 2, 3, 4, 5, 6, 8]}
