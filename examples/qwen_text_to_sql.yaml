# batchwright train --config examples/qwen_text_to_sql.yaml
# Only the query and its end token are learned, so the model stops by itself.
model: Qwen/Qwen2.5-Coder-0.5B
data: b-mc2/sql-create-context
input: "{context}\nQuestion: {question}\nSQL Query:\n"
target: answer
output_dir: runs/qwen-text-to-sql
