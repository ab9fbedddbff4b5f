"""Config files: our own, and those of Axolotl and LLaMA-Factory."""
