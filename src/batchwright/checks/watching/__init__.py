"""Take hold of what is to be checked: a Trainer, a plain loop or a data loader."""
