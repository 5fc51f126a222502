kind: psro
game: {name: leduc_poker}
iterations: 100
solver: nash
oracle: {name: exact}
