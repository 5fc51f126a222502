# Runs as it is. `raykiln check FILE --deep` prints the plan, and `raykiln schema image.steerable` every key.
kind: image.steerable
name: my-steerable
resources:
  workers: 1                    # more share each batch
data:
  train: example:strokes.npz    # for yours: a folder with a folder for each class, or a .npz with images and labels
model:
  blocks: 1                     # of attention, after the convolutions
train:
  batch: 32
  turns: false                  # quarter turns are exact anyway; true helps at other angles
baselines: [cnn_augmented, no_attention]
