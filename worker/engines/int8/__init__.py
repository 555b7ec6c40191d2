"""The int8 engine for x86-64 and Arm CPUs. Its kernels are C, in native/."""
