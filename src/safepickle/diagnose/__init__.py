"""Reports on an object that is about to be dumped, and on a payload that is about to be loaded."""

from safepickle.diagnose.explaining import explain
from safepickle.diagnose.explanation import Explanation, Part
from safepickle.diagnose.scanning import Scan, scan
from safepickle.diagnose.showing import Overview, show
from safepickle.diagnose.verifying import Verification, verify

__all__ = [
    "Explanation",
    "Overview",
    "Part",
    "Scan",
    "Verification",
    "explain",
    "scan",
    "show",
    "verify",
]
