# Runs as it is. `raykiln check FILE --deep` prints the plan, and `raykiln schema table.controllable` every key.
# Then: raykiln predict my-dial new.csv 'preference=[1, 5]'    (missing a "yes" costs five false alarms)
kind: table.controllable
name: my-dial
resources:
  workers: [1, 2]                  # the networks train side by side
data:
  train: example:subscribers.csv   # for yours: .csv, .tsv, .jsonl, .parquet or .xlsx
  target: left                     # classes, or an amount to forecast
control: embedding                 # or hypernetwork
certificate:
  confidence: 0.95                 # that all the bands of the trade-off curve hold together
