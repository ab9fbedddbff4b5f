"""`batchwright.speed_up`"""

import warnings
from typing import TypeVar

from batchwright.versions import needs_current_libraries

Model = TypeVar("Model")


@needs_current_libraries
def speed_up(model: Model) -> Model:
    """Give a transformers or PEFT model the packed and shared layouts, in place, and return it.

    Padded batches go in as before. The loss, the gradients, and the hidden states and logits of real tokens come out
    the same; values at padded positions mean nothing. Generation and saving are unchanged. Where the probe rejects the
    model, a warning says why and the model is left as it was.
    """
    from batchwright.model.speed_up import speed_up_in_place

    if (reason := speed_up_in_place(model)) is not None:
        warnings.warn(f"batchwright.speed_up leaves this model as it is. {reason}", stacklevel=3)
    return model
