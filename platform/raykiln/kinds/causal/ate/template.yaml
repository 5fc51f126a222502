# Runs as it is. `raykiln check FILE --deep` prints the plan, and `raykiln schema causal.ate` every key.
kind: causal.ate
name: my-effect
resources:
  workers: [1, 2]             # folds are fitted side by side
data:
  files: example:course.csv   # for yours: .csv, .tsv, .jsonl, .parquet or .xlsx. Here the true effect is 1,500
  treatment: course           # two values, such as 0 and 1
  outcome: income
  covariates: [age, region, income_before]   # only what was fixed before the treatment
  # text: [notes]             # free text, and columns of image paths, are embedded by a frozen encoder
  # images: [scan]
  # group: person             # if a person has several rows
estimator: aipw               # the average over everyone; att is over the treated, plr over the overlap
learner: auto                 # the best out of fold among linear, splines, lasso, boosting and mlp
