# Which alerts set off which, in simulated logs of 24 machines. Then: raykiln predict alerts recent.csv last=true
kind: events
name: alerts
resources: {workers: [1, 2]}
data: {train: "example:alerts.csv", sequence: machine, type: alert, time_unit: hours}
