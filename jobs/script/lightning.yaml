kind: script
command: >
  python lightning_model.py --lr {lr} --epochs {epochs} --checkpoints {checkpoint_dir}
  --nodes {nodes} --devices {workers_per_node}
params:
  lr: 1e-2
  epochs: 10
objective: {metric: val/loss, mode: min}
resources: {workers: 2}
