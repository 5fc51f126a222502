# Runs as it is. `raykiln check FILE --deep` prints the plan, and `raykiln schema llm.long-context` every key.
kind: llm.long-context
name: my-questions
resources:
  workers: [1, 2]          # chunks are scored side by side, even those of one document
base: HuggingFaceTB/SmolLM2-135M-Instruct   # a hub id, a folder, a run or models:/NAME@alias
data:
  files: ["example:logbook.jsonl"]   # for yours: a table with the columns document, question and answer
window: 512                # small, so that a CPU is enough. Remove it to use all the base's positions
chunks:
  tokens: auto             # a quarter of the window
  keep: 3                  # the answer is read from this many
answers:
  tokens: 32               # the longest answer
