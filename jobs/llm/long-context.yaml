# GPT-2 on documents longer than its 1,024 tokens, with every default. Give it yours: raykiln run THIS_FILE data.files=questions.jsonl
kind: llm.long-context
name: long-context
resources: {workers: [1, 2]}
base: openai-community/gpt2
data: {files: ["example:logbook.jsonl"]}
