# Runs as it is. `raykiln check FILE` prints the plan, and `raykiln schema llm.kv-compress` every key.
kind: llm.kv-compress
name: small-cache
resources:
  workers: [1, 2]          # a number, or [min, max]; each worker holds the model, on a GPU if the cluster has them
base: HuggingFaceTB/SmolLM2-135M-Instruct   # a hub id, a Hugging Face folder, a run or models:/NAME@alias
data:
  files: ["stdlib:a*.py"]  # some of Python's own source. For your text: ["books/*.txt"], .jsonl, .csv or .parquet
  val_fraction: 0.2        # the end of the text is held out, and scored
bits: 2                    # for each value: 1 to 4, in steps of 0.5
window_tokens: auto        # the length of the sequences; auto is 1,024
calibration_tokens: auto   # the predictors are fitted on these; auto follows the model's width
eval_tokens: 3072          # held-out tokens, scored through each cache
precision: fp32            # of the model; bf16 for a large one on a GPU
