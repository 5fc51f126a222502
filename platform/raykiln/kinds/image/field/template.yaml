# Runs as it is. `raykiln check FILE --deep` prints the plan, and `raykiln schema image.field` every key.
kind: image.field
name: my-field
resources:
  workers: [1, 2]                     # trial fits run side by side, and then the workers share the image
data:
  image: example:still-life.png       # for yours: a picture or an array; or points: a table with x, y and values
  mask: example:still-life-mask.png   # non-zero is observed; remove it if the holes are transparent or NaN
model:
  encoding: grid                      # or hash, or fourier
  finest: auto                        # the finest cell, in pixels
kar:
  weight: auto                        # how smooth; auto chooses on held-back points
