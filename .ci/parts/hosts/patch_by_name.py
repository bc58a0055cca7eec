"""A pytest plugin that turns on the two hosts of the standard library."""

import safepickle

safepickle.patch("copy", "pickle")
