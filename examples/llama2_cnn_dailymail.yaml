# hf auth login  (the model is gated)
# batchwright train --config examples/llama2_cnn_dailymail.yaml
# A long article is cut; the cue "Summary:" and the end token never are.
model: meta-llama/Llama-2-7b-hf
data: abisee/cnn_dailymail
subset: "3.0.0"
input: "{article}\nSummary: "
target: highlights
max_length: 640
max_target_length: 128
max_rows: 20000  # of each split; drop this line to use them all
lora: 16  # or train every weight over several GPUs, with `engine: fsdp`
output_dir: runs/llama2-cnn-dailymail
