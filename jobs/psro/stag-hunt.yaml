# Hunting together (action 0) pays each 4, and foraging (action 1) pays 1 whatever the other does.
# Ex²PSRO finds the hunt, with welfare 8. Plain PSRO stays at 2: add `exploration=null` to the command.
kind: psro
game:
  payoffs:
    row: [[4, 0, -4], [1, 1, 1], [-1, -1, -1]]
    column: [[4, 1, -1], [0, 1, -1], [-4, 1, -1]]
iterations: 6
solver: rrd
oracle: {name: ppo, steps: 20_000}
exploration: {criterion: max-min, beta: 4, anneal: 4}
