"""One module for each file format. To add one, give it `recognises` and `read`, and list it in `registry`."""
