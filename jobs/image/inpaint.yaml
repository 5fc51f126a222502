# Half of the pixels and three squares are hidden. The whole picture is only scored.
kind: image.field
resources: {workers: [1, 2]}
data:
  image: example:still-life.png
  mask: example:still-life-mask.png
  test: example:still-life.png
