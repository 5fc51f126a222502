# nanoGPT's CPU recipe, by characters. Give it the text: raykiln run THIS_FILE data.files=input.txt
kind: llm.pretrain
name: shakespeare
resources: {workers: [1, 2]}
data: {files: [tinyshakespeare.txt], tokenizer: chars, val_fraction: 0.1}
model: {family: llama, layers: 4, heads: 4, width: 128, context: 64}
train: {steps: 2000, batch: 12}
