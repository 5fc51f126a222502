# One model for every quantile. Then, for a strength that nine pots in ten exceed: raykiln predict forecast new.csv 'preference=[1, 9]'
kind: table.controllable
name: forecast
resources: {workers: [1, 2]}
data: {train: "example:firings.csv", target: strength}
control: hypernetwork
