kind: script
command: >
  python trainer.py --learning_rate {lr} --max_steps {steps} --seed {seed} --use_cpu {cpu}
  --output_dir {checkpoint_dir} --save_steps 20 --save_total_limit 1
  --report_to mlflow --logging_steps 10 --eval_strategy steps
params:
  lr: 1e-2
  cpu: true      # Trainer joins CPU workers only when it is told to. On GPUs, set false.
steps: 60
objective: {metric: eval_loss, mode: min}
resources: {workers: 2}
