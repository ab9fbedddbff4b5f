"""`batchwright verify`: try the promise, the memory estimate and the speed on this machine, with random weights.

suite       what is tried, in which order
sizing      how much work a device gets, and how large a model may be
specimens   the architectures, built in or from a config
shrinking   cut an architecture down until it fits the device and the time
rows        examples of random tokens
rehearsal   training steps through the engine, the probe and the passes of `train`
gradients   each layout against the plain model
peak        the memory estimate against what was taken
speed       tokens a second, beside `stock` steps
results     what was found
"""
