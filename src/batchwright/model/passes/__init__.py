"""One forward and backward pass: from a micro-batch, through the stacks and the head, to its loss."""
