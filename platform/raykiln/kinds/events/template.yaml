# Runs as it is. `raykiln check FILE --deep` prints the plan, and `raykiln schema events` every key.
kind: events
name: my-events
resources:
  workers: [1, 2]             # decays, types and networks are fitted side by side
data:
  train: example:alerts.csv   # for yours: a table with a row for each event, in any order
  time: time                  # numbers in any unit, or dates
  sequence: machine           # whose event it is; remove it for one long log
  type: alert                 # what happened; remove it if all are alike
decays: auto                  # how fast an event is forgotten; auto follows the gaps
serve: auto                   # the best on validation among poisson, hawkes, neural and residual
