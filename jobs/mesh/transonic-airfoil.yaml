# Pressure and wall shear on a NACA 0012 from the angle of attack: Smithers' airfoil_transonic arrays in one .npz.
kind: mesh.transolver
data:
  train: naca0012_transonic_surface.npz
  val_fraction: 0.2
  conditions: [params]
  targets: [snapshots_p_airfoil, snapshots_wn_airfoil]
train: {steps: 1000, batch: 4, log_every: 10}
