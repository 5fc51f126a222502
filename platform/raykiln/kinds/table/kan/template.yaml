# Runs as it is. `raykiln check FILE --deep` prints the plan, and `raykiln schema table.kan` every key.
kind: table.kan
name: my-kan
resources:
  workers: [1, 2]              # the networks train side by side
data:
  train: example:firings.csv   # for yours: .csv, .tsv, .jsonl, .parquet or .xlsx
  target: strength             # amounts or classes. All other columns are inputs, unless `inputs` lists some
hidden: [16]                   # units of each hidden layer
code: 3                        # numbers that an edge stores; 0 is a plain KAN
