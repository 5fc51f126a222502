# `raykiln eval` as a job, for a cluster or for the last step of a pipeline. Name your own model and data.
kind: evaluate
name: my-scores
model: my-model            # a run, an export, models:/NAME@alias, or in a pipeline a job's name
data:
  files: example:comparisons.csv   # what the model's kind is scored on; none for one that is scored by playing
options: {}                # the model's own keys, as `raykiln eval` takes them
