# Volumes of 16 x 16 x 16, with bent rods that all stand upright. Two of the six classes are mirror images.
kind: image.steerable
data: {train: "example:rods.npz"}
train: {steps: 400, batch: 16}
