# One recording of a grasp becomes a policy for any pose of the block. Needs the extra `mujoco`.
kind: robot.imitate
resources:
  workers: [1, 2]
scene:
  name: grasp
recordings:
  files: example:grasp.csv
factors:
  x: [-0.15, 0.15]
  y: [-0.15, 0.15]
  yaw: [-1, 1]
  size: [0.03, 0.055]
shifts:
  new-poses: {x: [-0.15, 0.15], y: [-0.15, 0.15], yaw: [-1, 1]}
  large: {size: 0.05}
  far: {x: 0.22, y: -0.22}
  crosswise: {yaw: 1.5}
  heavy: {mass: 0.4}
