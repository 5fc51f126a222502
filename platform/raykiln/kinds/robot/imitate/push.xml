<mujoco model="push">
  <!-- A ball pushes a puck in a plane. Their contact has no friction, so the puck slides off a careless push. -->
  <option timestep="0.01" integrator="implicitfast"/>
  <size memory="256K"/>
  <default>
    <geom condim="1"/>
    <velocity kv="80" ctrlrange="-0.4 0.4"/>
  </default>
  <worldbody>
    <light pos="0 0 1"/>
    <geom name="table" type="plane" size="0.5 0.5 0.01" pos="0 0 -0.04" contype="0" conaffinity="0"/>
    <body name="hand" pos="-0.15 0 0">
      <joint name="hand_x" type="slide" axis="1 0 0"/>
      <joint name="hand_y" type="slide" axis="0 1 0"/>
      <geom size="0.015" mass="1" rgba="0.2 0.4 0.8 1"/>
    </body>
    <body name="object">
      <joint name="object_x" type="slide" axis="1 0 0" damping="4" frictionloss="0.3"/>
      <joint name="object_y" type="slide" axis="0 1 0" damping="4" frictionloss="0.3"/>
      <geom size="0.04" mass="0.2" rgba="0.9 0.5 0.1 1"/>
    </body>
    <body name="goal" pos="0.2 0 0">
      <site size="0.03" rgba="0.2 0.8 0.3 0.3"/>
    </body>
  </worldbody>
  <actuator>
    <velocity joint="hand_x"/>
    <velocity joint="hand_y"/>
  </actuator>
</mujoco>
