# Runs as it is. `raykiln check FILE --deep` prints the plan, and `raykiln schema preferences` every key.
kind: preferences
name: my-preferences
resources:
  workers: [1, 2]      # problems, or folds, run side by side
corruptions: 45        # the most answers that may be false on purpose
beta: 2                # how much to explore
simulator:             # a judge with a hidden reward, asked 2,000 times
  attack: targeted     # the first 45 answers that agree with the truth are flipped
# For your own comparisons, put this in place of `simulator`:
# data:
#   files: votes.csv   # with the columns left, right and winner
