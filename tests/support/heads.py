"""Every task with its defaults, and its head, by the head's name."""

from batchwright.tasks import all_variants

TASKS = {task.head.name: task for task in reversed(list(all_variants()))}
HEADS = {name: task.head for name, task in TASKS.items()}
