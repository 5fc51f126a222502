# The strength of pots from their firing, with each input's curve. Give it yours: raykiln run THIS_FILE data.train=FILE data.target=COLUMN
kind: table.kan
name: kan
resources: {workers: [1, 2]}
data: {train: "example:firings.csv", target: strength}
