# A 2-bit cache for SmolLM2. Give it the text: raykiln run THIS_FILE 'data.files=books/*.txt'
kind: llm.kv-compress
name: kv-compress
resources: {workers: [1, 2]}
base: HuggingFaceTB/SmolLM2-135M-Instruct
data: {files: ["books/*.txt"]}
bits: 2
