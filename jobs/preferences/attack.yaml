# Each round offers 10 of 200 items, and an adversary flips the first 100 answers that agree with the truth.
kind: preferences
name: attack
resources: {workers: [1, 2]}
simulator: {dimensions: 10, candidates: 200, offered: 10}
corruptions: 100
