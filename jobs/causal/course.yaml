# The effect of a course on those who took it, in simulated data. Give it yours with data.files=FILE and the columns' names.
kind: causal.ate
name: course
resources: {workers: [1, 2]}
data: {files: "example:course.csv", treatment: course, outcome: income, covariates: [age, region, income_before]}
estimator: att
