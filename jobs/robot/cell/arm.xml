<mujoco>
  <!-- An arm of six hinges on position servos, with two fingers. At its keyframe the gripper points down. -->
  <default>
    <default class="arm">
      <joint axis="0 1 0" armature="0.1"/>
      <geom type="capsule" size="0.025" contype="0" conaffinity="0" rgba="0.7 0.7 0.7 1"/>
      <position kp="2000" kv="60"/>
    </default>
    <default class="finger">
      <joint type="slide" range="0 0.04" armature="0.5"/>
      <geom type="box" size="0.012 0.004 0.03" mass="0.05" rgba="0.2 0.4 0.8 1"/>
      <position kp="500" kv="40" ctrlrange="0 0.04" forcerange="-20 20"/>
    </default>
  </default>
  <worldbody>
    <body name="base" pos="-0.4 0 0.26" childclass="arm" gravcomp="1">
      <joint name="pan" axis="0 0 1"/>
      <geom fromto="0 0 -0.24 0 0 0"/>
      <body name="upper_arm" gravcomp="1">
        <joint name="shoulder"/>
        <geom fromto="0 0 0 0.4 0 0"/>
        <body name="forearm" pos="0.4 0 0" gravcomp="1">
          <joint name="elbow"/>
          <geom fromto="0 0 0 0.4 0 0"/>
          <body name="wrist" pos="0.4 0 0" gravcomp="1">
            <joint name="pitch"/>
            <joint name="roll" axis="1 0 0"/>
            <joint name="twist" axis="0 0 1"/>
            <geom type="box" size="0.015 0.05 0.02" pos="0 0 -0.025" mass="0.5"/>
            <site name="pinch" pos="0 0 -0.1"/>
            <body name="left" pos="0 0.004 -0.08" childclass="finger" gravcomp="1">
              <joint name="left" axis="0 1 0"/>
              <geom/>
            </body>
            <body name="right" pos="0 -0.004 -0.08" childclass="finger" gravcomp="1">
              <joint name="right" axis="0 -1 0"/>
              <geom/>
            </body>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <contact>
    <exclude body1="left" body2="right"/>
  </contact>
  <equality>
    <joint joint1="left" joint2="right" solref="0.01 1"/>
  </equality>
  <actuator>
    <position class="arm" joint="pan"/>
    <position class="arm" joint="shoulder"/>
    <position class="arm" joint="elbow"/>
    <position class="arm" joint="pitch"/>
    <position class="arm" joint="roll"/>
    <position class="arm" joint="twist"/>
    <position class="finger" joint="left" name="left"/>
    <position class="finger" joint="right" name="right"/>
  </actuator>
  <keyframe>
    <key name="home" qpos="0 -1.186 2.372 -1.186 0 0 0.04 0.04"/>
  </keyframe>
</mujoco>
