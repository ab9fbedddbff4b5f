# pip install ".[deepspeed]"
# batchwright train --config examples/bert_zero2.yaml
# One process starts for each visible GPU. For rows nested in JSON, add `records: path.to.rows`.
model: google-bert/bert-base-uncased
data: fancyzhx/ag_news
input: text
target: label
engine: deepspeed
zero_stage: 2
output_dir: runs/bert-ag-news
