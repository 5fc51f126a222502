# The climb to the best state pays on the model, and not once a fifth of the steps may go anywhere.
kind: robust-rl
env: {mdp: three-states.json}
uncertainty: {set: contamination, radius: 0.2}
epsilon: 0.01
learner: {name: ppo}
baseline: true
