"""Changes to a script's text, which a rule may offer. `fixes` tries them out."""
