<mujoco model="grasp">
  <!-- A two-finger gripper lifts a block and holds it at a goal in the air. Only friction holds the block. -->
  <option timestep="0.005" integrator="implicitfast" cone="elliptic" impratio="10"/>
  <size memory="1M"/>
  <default>
    <geom friction="0.8" solref="0.01 1" solimp="0.95 0.99 0.001"/>
    <velocity kv="200" ctrlrange="-0.4 0.4" forcerange="-60 60"/>
    <default class="finger">
      <position kp="500" kv="40" ctrlrange="0 0.04" forcerange="-20 20"/>
      <joint type="slide" range="0 0.04" armature="0.5"/>
      <geom type="box" size="0.012 0.004 0.03" mass="0.05" rgba="0.2 0.4 0.8 1"/>
    </default>
  </default>
  <worldbody>
    <light pos="0 0 1"/>
    <geom name="table" type="plane" size="0.5 0.5 0.01"/>
    <!-- The hand's origin is between the fingertips. -->
    <body name="hand" pos="-0.1 0 0.16" gravcomp="1">
      <joint name="hand_x" type="slide" axis="1 0 0" range="-0.25 0.45" armature="4"/>
      <joint name="hand_y" type="slide" axis="0 1 0" range="-0.35 0.35" armature="4"/>
      <joint name="hand_z" type="slide" axis="0 0 1" range="-0.16 0.2" armature="4"/>
      <joint name="hand_yaw" axis="0 0 1" range="-150 150" armature="0.01"/>
      <geom name="palm" type="box" size="0.015 0.05 0.008" pos="0 0 0.06" mass="1" rgba="0.3 0.3 0.3 1"/>
      <body name="left" pos="0 0.004 0.02" childclass="finger" gravcomp="1">
        <joint name="left" axis="0 1 0"/>
        <geom/>
      </body>
      <body name="right" pos="0 -0.004 0.02" childclass="finger" gravcomp="1">
        <joint name="right" axis="0 -1 0"/>
        <geom/>
      </body>
    </body>
    <body name="object" pos="0 0 0.02">
      <freejoint/>
      <geom type="box" size="0.04 0.02 0.02" mass="0.1" rgba="0.9 0.5 0.1 1"/>
    </body>
    <body name="goal" pos="0.1 0 0.12">
      <site size="0.03" rgba="0.2 0.8 0.3 0.3"/>
    </body>
  </worldbody>
  <contact>
    <exclude body1="left" body2="right"/>
  </contact>
  <equality>
    <joint joint1="left" joint2="right" solref="0.01 1"/>
  </equality>
  <actuator>
    <velocity joint="hand_x"/>
    <velocity joint="hand_y"/>
    <velocity joint="hand_z"/>
    <velocity joint="hand_yaw" kv="2" ctrlrange="-2 2"/>
    <position name="left" joint="left" class="finger"/>
    <position name="right" joint="right" class="finger"/>
  </actuator>
  <keyframe>
    <key name="open" qpos="0 0 0 0 0.04 0.04 0 0 0.02 1 0 0 0"/>
  </keyframe>
</mujoco>
