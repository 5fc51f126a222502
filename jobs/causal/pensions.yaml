# What being eligible for a 401(k) plan does to savings, on the 1991 SIPP extract: raykiln run THIS_FILE data.files=401k.csv
kind: causal.ate
name: pensions
resources: {workers: [1, 2]}
data:
  files: 401k.csv
  treatment: e401
  outcome: net_tfa
  covariates: [age, inc, educ, fsize, marr, twoearn, db, pira, hown]   # not p401, tw or nifa, which follow the treatment
