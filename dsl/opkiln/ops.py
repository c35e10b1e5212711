"""The standard library: another name for the generated package `opkiln_ops`."""

import sys
from typing import TYPE_CHECKING

import opkiln_ops

if TYPE_CHECKING:
    from opkiln_ops import *  # noqa: F403

# A re-export would load every op at once; the package itself loads each on first use.
sys.modules[__name__] = opkiln_ops
