"""`import safepickle.auto` calls `safepickle.patch()`."""

from safepickle.hosts import patch

patch()
