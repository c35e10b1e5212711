"""Ops inside PyTorch. Only this package imports torch."""

from opkiln.torch.custom_ops import wrap

__all__ = ["wrap"]
