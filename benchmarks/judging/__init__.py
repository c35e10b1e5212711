"""How well `opkiln check --against` tells faulty kernels from right ones."""
