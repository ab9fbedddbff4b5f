# batchwright train --config examples/t5_xsum.yaml
model: google-t5/t5-small
data: EdinburghNLP/xsum
input: "summarize: {document}"
target: summary
max_rows: 20000  # of each split; drop this line to use them all
output_dir: runs/t5-xsum
