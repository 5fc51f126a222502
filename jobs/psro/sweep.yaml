kind: psro
name: psro-sweep
game: {name: leduc_poker}
iterations: 30
oracle: {name: exact}
tune:
  space: {solver: "grid(nash, uniform, rrd, alpha-rank)"}
