# Runs as it is. `raykiln check FILE --deep` prints the plan, and `raykiln schema causal.counterfactual` every key.
# Then: raykiln predict my-what-if rows.csv do.water=36
kind: causal.counterfactual
name: my-what-if
resources:
  workers: [1, 2]              # the flows train side by side
data:
  files: example:batches.csv   # for yours: .csv, .tsv, .jsonl, .parquet or .xlsx
  order: [humidity, water, density, hardness]   # measurements, causes first
  # context: [site]            # what comes before them all; it may be categories
seeds: 5                       # flows, whose disagreement comes with each answer
