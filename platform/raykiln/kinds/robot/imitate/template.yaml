# Runs as it is. `raykiln check FILE --deep` prints the plan, and `raykiln schema robot.imitate` every key.
kind: robot.imitate
name: my-policy
resources:
  workers: [1, 2]               # they share the episodes
scene:
  name: push                    # or grasp; or file: your own MJCF, with its hand, object and goal
expert: scripted                # or my.py:act, or a robust-rl run; or in its place recordings: path.csv
factors:                        # hard limits; each range grows toward them while the policy copes
  mass: [0.05, 1]               # kg
  size: [0.025, 0.06]           # the puck's radius, in m
  turn: [-2, 2]                 # of the goal around the puck, in rad
  offset: [-0.2, 0.2]           # an error in every measured position, in m
shifts:                         # only scored, never trained on
  heavy: {mass: 0.8}
  large: {size: 0.055}
  turned: {turn: 1.5}
  miscalibrated: {offset: 0.15}
  combined: {mass: 0.8, size: 0.055, turn: 1.5, offset: 0.15}
  very-heavy: {mass: 2}         # this one and the next are beyond the limits
  slippery: {friction: 0.2}
