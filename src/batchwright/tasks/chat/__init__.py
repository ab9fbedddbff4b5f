"""Conversations to examples, through the model's own unedited chat template.

template    renders text, as `apply_chat_template` does
endings     finds the token that ends an assistant's turn
replies     one turn's prompt and the text that follows it
losses      finds what a template leaves out
scripts     a whole conversation as text units; `blindness` proves when they can be filled in without rendering
assembly    units to tokens and labels
fitting     what to cut when a conversation is too long
task        chooses the template, and hands rows to `causal` or `seq2seq`
"""
