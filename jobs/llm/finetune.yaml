# Teach SmolLM2 to write café orders in a fixed form. For your own rows: raykiln run FILE data.files=chats.jsonl
kind: llm.finetune
resources: {workers: [1, 8]}
model: {init_from: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {files: "example:orders.jsonl", template: chat}
lora: {rank: 16}
train: {epochs: 2, batch: 8}
