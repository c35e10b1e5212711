"""What a spec means, computed with NumPy, and how far from that a correct kernel may be.

This reads the checked IR as it is, and shares no pass with code generation. `evaluate` runs an op,
`infer` and `host_value` only what the host works out, and `check_law` one of its laws.
"""

from opkiln.reference.host import Inference, Operand, Shaped, Unbound, host_value, infer
from opkiln.reference.laws import Verdict, check_law
from opkiln.reference.outputs import Evaluation, Mismatch, Output, evaluate
from opkiln.reference.precision import BY_LANGUAGE, OPENCL, Precision

__all__ = [
    "BY_LANGUAGE",
    "OPENCL",
    "Evaluation",
    "Inference",
    "Mismatch",
    "Operand",
    "Output",
    "Precision",
    "Shaped",
    "Unbound",
    "Verdict",
    "check_law",
    "evaluate",
    "host_value",
    "infer",
]
