# A scene of your own: an arm from an included file, and a mesh. It learns from the recording of another robot.
kind: robot.imitate
resources:
  workers: [1, 2]
scene:
  file: cell/cell.xml
  hand: pinch
  object: ingot
  goal: shelf
  gripper: [left, right]
  steps: 70
recordings:
  files: example:grasp.csv
factors:
  x: [-0.1, 0.1]
  y: [-0.15, 0.15]
  yaw: [-1, 1]
  size: [0.03, 0.055]
shifts:
  new-poses: {x: [-0.1, 0.1], y: [-0.15, 0.15], yaw: [-1, 1]}
  large: {size: 0.05}
baselines: [plain]
