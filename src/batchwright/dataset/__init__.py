"""From DATA to stored examples: the recipe, the encoded files, the hold-out, and the rows of each step."""
