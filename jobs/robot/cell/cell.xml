<mujoco model="cell">
  <compiler meshdir="meshes"/>
  <option timestep="0.005" integrator="implicitfast" cone="elliptic" impratio="10"/>
  <size memory="1M"/>
  <default>
    <geom friction="0.8" solref="0.01 1" solimp="0.95 0.99 0.001"/>
  </default>
  <include file="arm.xml"/>
  <asset>
    <mesh name="ingot" file="ingot.obj" scale="0.001 0.001 0.001"/>
  </asset>
  <worldbody>
    <light pos="0 0 2"/>
    <geom type="plane" size="1 1 0.01"/>
    <body name="ingot" pos="0 0 0.02">
      <freejoint/>
      <geom type="mesh" mesh="ingot" mass="0.15" rgba="0.9 0.5 0.1 1"/>
    </body>
    <body name="shelf" pos="0.1 0 0.12"/>
  </worldbody>
</mujoco>
