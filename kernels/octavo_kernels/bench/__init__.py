"""Times each kernel against its ceiling: `octavo bench kernels`."""
