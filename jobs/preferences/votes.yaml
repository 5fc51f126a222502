# Rank items from a file of comparisons, and suggest the next pairs. Give it yours: raykiln run THIS_FILE data.files=votes.csv
kind: preferences
name: votes
data: {files: "example:comparisons.csv"}
corruptions: 20
