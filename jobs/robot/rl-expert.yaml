# Learns to push by RL. Then: raykiln init robot.imitate > push.yaml && raykiln run push.yaml expert=rl-expert
kind: robust-rl
env:
  id: raykiln.kinds.robot.imitate.environment:make
  params:
    scene: push
    factors: {turn: [-2, 2], size: [0.025, 0.06]}
uncertainty: {set: contamination, radius: 0}
epsilon: 1.5   # with the span, a discount of 0.95
span: 30
learner: {name: ppo, steps: 400000}
evaluation: {episodes: 4, steps: 500, burn_in: 0}
