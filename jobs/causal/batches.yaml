# What each batch would have been like with other water. Then: raykiln predict batches rows.csv do.water=36
kind: causal.counterfactual
name: batches
resources: {workers: [1, 2]}
data: {files: "example:batches.csv", order: [humidity, water, density, hardness]}
