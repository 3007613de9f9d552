"""This package selects GPUs by UUID on machines that mix coherent and PCIe GPUs."""
