# Much of what these limits allow cannot be done: a block too wide for the gripper, too heavy to hold, or out of reach.
# The baseline `fixed` draws from all of it, and the run finds its own ranges. Needs the extra `mujoco`.
kind: robot.imitate
resources:
  workers: [1, 2]
scene:
  name: grasp
expert: scripted
factors:
  mass: [0.02, 3]
  size: [0.025, 0.12]
  y: [-0.6, 0.6]
  yaw: [-1, 1]
shifts:
  solvable: {mass: [0.02, 0.5], size: [0.025, 0.07], y: [-0.3, 0.3], yaw: [-1, 1]}
  light-and-small: {mass: 0.03, size: 0.028}
  too-wide: {size: 0.1}
baselines: [fixed, adapted]
