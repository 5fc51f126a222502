kind: script
command: >
  python distributed.py --lr {lr} --steps {steps}
  --checkpoints {checkpoint_dir} --out {output_dir}
params: {lr: 0.1}
steps: 200
objective: {metric: val/loss, mode: min}
resources: {workers: 2}
